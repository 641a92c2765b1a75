"""mbrl-lib's planner, around one of its models or a function."""

import argparse

import torch

from benchmarks.harness import OPTIONS


def planning_agent(optimiser: str, settings: dict, actions, horizon: int, warm: bool, score):
    import mbrl.planning
    import omegaconf

    config = {
        "_target_": f"mbrl.planning.{optimiser}",
        "lower_bound": "???",
        "upper_bound": "???",
        "device": OPTIONS.device,
        **settings,
    }
    agent = mbrl.planning.TrajectoryOptimizerAgent(
        omegaconf.OmegaConf.create(config),
        actions.low.tolist(),
        actions.high.tolist(),
        planning_horizon=horizon,
        keep_last_solution=warm,
    )
    agent.set_trajectory_eval_fn(score)
    return agent


def cem_settings(planner) -> dict:
    return {
        "num_iterations": planner.iterations,
        "population_size": planner.population,
        "elite_ratio": planner.elite_count / planner.population,
        "alpha": planner.smoothing,
        "clipped_normal": planner.sampling == "clipped",
        "return_mean_elites": True,
    }


def agent_in(model, seen, actions, planner, terminated, reward=None):
    import mbrl.models

    spaces = argparse.Namespace(observation_space=seen, action_space=actions)
    source = torch.Generator(OPTIONS.device)
    env = mbrl.models.ModelEnv(spaces, model, terminated, reward, generator=source)
    return planning_agent(
        "CEMOptimizer",
        cem_settings(planner),
        actions,
        planner.horizon,
        planner.warm_start,
        lambda state, plans: env.evaluate_action_sequences(plans, state, planner.particles),
    )
