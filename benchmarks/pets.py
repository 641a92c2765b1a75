"""PETS beside mbrl-lib's, with the task and the ensemble of its cartpole recipe."""

import numpy as np
import torch

import foreplan as fp
from benchmarks import mbrl_lib
from benchmarks.harness import OPTIONS, Row, Work, also_compiled
from benchmarks.ours import Bench, box

STATE = np.full(4, 0.01, np.float32)
MEMBERS, PLANNING_MEMBERS, BATCH = 7, 5, 256


def bench(actions: int, width: int) -> Bench:
    settings = {
        "members": MEMBERS,
        "planning_members": PLANNING_MEMBERS,
        "layers": [width] * 4,
        "batch_size": BATCH,
        "reward": "foreplan.importers.mbrl_tasks:cartpole_reward",
        "terminated": "foreplan.importers.mbrl_tasks:cartpole_fell",
    }
    return Bench("pets", box(4), box(actions), settings)


def peer_model(actions: int, width: int):
    import mbrl.models

    ensemble = mbrl.models.GaussianMLP(
        4 + actions,
        4,
        OPTIONS.device,
        num_layers=4,
        ensemble_size=MEMBERS,
        hid_size=width,
        propagation_method="random_model",
        activation_fn_cfg={"_target_": "torch.nn.SiLU"},
    )
    model = mbrl.models.OneDTransitionRewardModel(
        ensemble, normalize=True, learned_rewards=False, num_elites=PLANNING_MEMBERS
    )
    model.set_elite(list(range(PLANNING_MEMBERS)))
    return model


def peer_decision(actions: int, width: int, planner) -> Work:
    from mbrl.env import reward_fns, termination_fns

    task = termination_fns.cartpole, reward_fns.cartpole
    agent = mbrl_lib.agent_in(peer_model(actions, width), box(4), box(actions), planner, *task)
    return lambda: agent.act(STATE)


def peer_update() -> Work:
    import mbrl.types

    model, source = peer_model(1, 200), np.random.default_rng(0)
    before, after = source.random((2, MEMBERS, BATCH, 4), np.float32)
    actions, ends = before[..., :1], np.zeros((MEMBERS, BATCH), bool)
    batch = mbrl.types.TransitionBatch(before, actions, after, before[..., 0], ends, ends)
    adam = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-5)
    return lambda: model.update(batch, adam)


def decision(search: tuple[int, int, int], particles: int, actions: int, width: int) -> Row:
    sizes = dict(zip(("population", "iterations", "horizon"), search, strict=True))
    planner = fp.planner_preset("mbrl-lib", particles=particles, propagation="ts1", **sizes)
    note = f"{particles} particles, {actions}-dimensional actions, width {width}"
    return Row(
        f"PETS decision, {' × '.join(map(str, search))}, {note}",
        lambda: bench(actions, width).decision(planner, observation=STATE),
        {"mbrl-lib": lambda: peer_decision(actions, width, planner)},
        products=True,
    )


def rows() -> list[Row]:
    return [
        decision((350, 5, 15), 20, 1, 200),
        decision((2000, 2, 7), 10, 17, 131),
        *also_compiled(decision((20, 3, 40), 5, 3, 77)),
        Row(
            f"PETS update, {MEMBERS} × {BATCH} steps",
            lambda: bench(1, 200).update(fp.CEM()),
            {"mbrl-lib": peer_update},
            products=True,
        ),
    ]
