"""PlaNet's decision and update at the paper's sizes, beside mbrl-lib's. Run with `make bench`."""

import argparse
import statistics
import time
from collections.abc import Callable

import gymnasium as gym
import mbrl.models
import mbrl.planning
import mbrl.types
import numpy as np
import omegaconf
import torch
from torch.utils.flop_counter import FlopCounterMode

import foreplan as fp
from foreplan.agents.planet.agent import PlaNet
from foreplan.agents.planet.config import PlaNetSettings
from foreplan.compute.hardware import Compute, ComputeSettings, platform_name
from foreplan.core.actions import describe_actions
from foreplan.core.episode import Episode
from foreplan.core.observations import describe_observations
from foreplan.core.streams import generator
from foreplan.data.store import EpisodeStore
from foreplan.planning.control import Controller

ACTIONS = gym.spaces.Box(-1, 1, (6,))
FRAMES = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
BATCH = WINDOW = 50
Work = Callable[[], object]


def foreplan_work(precision: str) -> dict[str, Work]:
    observations, actions = describe_observations(FRAMES, 64), describe_actions(ACTIONS)
    compute = Compute(ComputeSettings(precision=precision))
    agent = PlaNet(PlaNetSettings(), observations, actions, compute, seed=0)
    policy = agent.policy(fp.planner_preset("planet"))
    controller, frame = Controller(policy, observations.encode, actions), FRAMES.sample()
    frames = torch.randint(256, (251, *FRAMES.shape), dtype=torch.uint8)
    store, learner = EpisodeStore(), agent.learner()
    episode = Episode({"image": frames}, torch.rand(250, 6), torch.rand(250), False, 1000, 0)
    store.extend([episode] * 5)
    return {
        "decision": lambda: controller.act(frame),
        "update": lambda: learner.update(store, generator(0)),
    }


def mbrl_work() -> dict[str, Work]:
    """The sizes and the optimiser of mbrl-lib's own PlaNet configuration."""
    model = mbrl.models.PlaNetModel(
        obs_shape=(3, 64, 64),
        obs_encoding_size=1024,
        encoder_config=((3, 32, 4, 2), (32, 64, 4, 2), (64, 128, 4, 2), (128, 256, 4, 2)),
        decoder_config=(
            (1024, 1, 1),
            ((1024, 128, 5, 2), (128, 64, 5, 2), (64, 32, 6, 2), (32, 3, 6, 2)),
        ),
        latent_state_size=30,
        action_size=6,
        belief_size=200,
        hidden_size_fcs=200,
        device="cpu",
    )
    spaces = argparse.Namespace(observation_space=FRAMES, action_space=ACTIONS)
    model_env = mbrl.models.ModelEnv(
        spaces,
        model,
        lambda action, state: torch.zeros(len(state), 1, dtype=torch.bool),
        generator=torch.Generator(),
    )
    optimiser = {
        "_target_": "mbrl.planning.CEMOptimizer",
        "num_iterations": 10,
        "elite_ratio": 0.1,
        "population_size": 1000,
        "alpha": 0.0,
        "lower_bound": "???",
        "upper_bound": "???",
        "return_mean_elites": True,
        "device": "cpu",
        "clipped_normal": True,
    }
    agent = mbrl.planning.TrajectoryOptimizerAgent(
        omegaconf.OmegaConf.create(optimiser),
        ACTIONS.low.tolist(),
        ACTIONS.high.tolist(),
        planning_horizon=12,
        keep_last_solution=False,
    )
    agent.set_trajectory_eval_fn(
        lambda state, actions: model_env.evaluate_action_sequences(actions, state, num_particles=1)
    )
    frame = FRAMES.sample().transpose(2, 0, 1).astype(np.float32)

    def decide() -> object:
        model.reset_posterior()
        model.update_posterior(frame)
        return agent.act(frame)

    source = np.random.default_rng(0)
    frames = source.random((BATCH, WINDOW, 3, 64, 64), np.float32) * 255
    rewards, ends = source.random((BATCH, WINDOW), np.float32), np.zeros((BATCH, WINDOW), bool)
    actions = source.random((BATCH, WINDOW, 6), np.float32)
    # Its batch is ready-made, while our time includes drawing one from the store.
    batch = mbrl.types.TransitionBatch(frames, actions, frames[:, :1], rewards, ends, ends)
    adam = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4, weight_decay=1e-5)
    return {"decision": decide, "update": lambda: model.update(batch, adam)}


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


def main() -> None:
    peer = mbrl_work()
    precisions = dict.fromkeys([Compute(ComputeSettings()).precision, "fp32"])
    ours = {precision: foreplan_work(precision) for precision in precisions}
    ceilings = {precision: matrix_ceiling(precision) for precision in precisions}
    print(f"{platform_name()}, {torch.get_num_threads()} threads")
    print("Matrix ceiling:", *(f"{p} {flops / 1e9:.0f} GFLOP/s" for p, flops in ceilings.items()))
    print("| Work | Precision | foreplan | mbrl-lib | Ratio | Limit | Share of the limit |")
    print("|---|---|---|---|---|---|---|")
    for name, repeats in (("decision", 9), ("update", 3)):
        flops = count_flops(peer[name])  # of the plain algorithm, whatever shortcuts we take
        works = {precision: work[name] for precision, work in ours.items()}
        times = median_seconds({**works, "peer": peer[name]}, repeats)
        for precision in precisions:
            seconds, limit = times[precision], flops / ceilings[precision]
            print(
                f"| {name} | {precision} | {seconds:.3f} s | {times['peer']:.3f} s "
                f"| {times['peer'] / seconds:.2f}x | {limit:.3f} s | {limit / seconds:.0%} |"
            )


if __name__ == "__main__":
    main()
