"""What the benchmarks share: timing in turns, the hardware's limit, and mbrl-lib's planner."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from foreplan.compute.hardware import Compute, ComputeSettings, platform_name

Work = Callable[[], object]


def median_seconds(works: dict[str, Work], repeats: int) -> dict[str, float]:
    """In turns, so that a drifting machine slows all alike. The first turn warms up."""
    times = {name: [] for name in works}
    for _ in range(repeats + 1):
        for name, work in works.items():
            began = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def matrix_ceiling(precision: str) -> float:
    """FLOP/s of a 1000×400×600 product, by the faster of the plain and the packed kernel."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    inputs, weights = torch.randn(1000, 400, dtype=dtype), torch.randn(600, 400, dtype=dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(weights, 1000)
    kernels = {
        "plain": lambda: torch.nn.functional.linear(inputs, weights),
        "packed": lambda: torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], ""),
    }
    return 2 * 1000 * 400 * 600 / min(median_seconds(kernels, 200).values())


def count_flops(work: Work) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def print_table(
    our_work: Callable[[str], dict[str, Work]],
    peer: dict[str, Work],
    peer_name: str,
    repeats: dict[str, int],
    plain: Callable[[], dict[str, Work]] | None = None,
) -> None:
    """The limit is the time of the products of `plain`, or else of the peer, at the ceiling."""
    # foreplan's setting of the allocator holds for the whole process, and speeds the peer up too.
    as_installed = {name: median_seconds({"": peer[name]}, n)[""] for name, n in repeats.items()}
    counted = plain() if plain else peer
    precisions = dict.fromkeys([Compute(ComputeSettings()).precision, "fp32"])
    ours = {precision: our_work(precision) for precision in precisions}
    ceilings = {precision: matrix_ceiling(precision) for precision in precisions}
    print(f"{platform_name()}, {torch.get_num_threads()} threads")
    print("Matrix ceiling:", *(f"{p} {flops / 1e9:.0f} GFLOP/s" for p, flops in ceilings.items()))
    print(
        f"| Work | Precision | foreplan | {peer_name} | With our allocator | Share of the limit |"
    )
    print("|---|---|---|---|---|---|")
    for name, count in repeats.items():
        flops = count_flops(counted[name])
        works = {precision: work[name] for precision, work in ours.items()}
        times = median_seconds({**works, "peer": peer[name]}, count)
        for precision in precisions:
            seconds, limit = times[precision], flops / ceilings[precision]
            peers = (f"{t:.3f} s, {t / seconds:.2f}x" for t in (as_installed[name], times["peer"]))
            cells = name, precision, f"{seconds:.3f} s", *peers, f"{limit / seconds:.0%}"
            print(f"| {' | '.join(cells)} |")


def mbrl_agent(model_env, cem: dict, horizon: int, particles: int, warm_start: bool):
    import mbrl.planning
    import omegaconf

    optimiser = {
        "_target_": "mbrl.planning.CEMOptimizer",
        "elite_ratio": 0.1,
        "lower_bound": "???",
        "upper_bound": "???",
        "return_mean_elites": True,
        "device": "cpu",
        **cem,
    }
    agent = mbrl.planning.TrajectoryOptimizerAgent(
        omegaconf.OmegaConf.create(optimiser),
        model_env.action_space.low.tolist(),
        model_env.action_space.high.tolist(),
        planning_horizon=horizon,
        keep_last_solution=warm_start,
    )
    agent.set_trajectory_eval_fn(
        lambda state, actions: model_env.evaluate_action_sequences(actions, state, particles)
    )
    return agent
