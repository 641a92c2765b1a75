"""What every agent must do."""

import json
import random
import shutil
from importlib.metadata import entry_points

import helpers
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import same_weights, start_command

import foreplan as fp
from foreplan.core.tensor_files import read_tensors
from foreplan.planning.presets import SEARCHES, revise

LEARNERS = sorted(entry_points(group="foreplan.agents").names - {"own"})
every_agent = pytest.mark.parametrize("agent", LEARNERS)

SCHEDULE = {"agent.episodes_per_round": 8, "agent.batch_size": 32}
# With few episodes, a recurrent model learns by heart which way the wind blew in each.
RANDOM_EPISODES = {
    ("planet", "Cliff"): 400,
    ("pets", "Cliff"): 32,
    ("tdmpc2", "Cliff"): 32,
    ("world-models", "Cliff"): 400,
}
# Each with the most that an untrained agent may score, and the least that a trained one must.
TASKS = {"Line": (-14, -5), "Cliff": (12, 27), "Wide": (-16, -8), "Bandit": (-0.25, -0.15)}
GAMES = {"foreplan/Catch-v0": (0, 8), "Cliff": (12, 27)}  # for an agent that needs pixels and keys
LEARNS = {
    "planet": {
        "agent.updates_per_round": 250,
        "agent.learning_rate": 0.01,
        "agent.rounds": 3,
        "agent.weight_averaging": 0.95,
        "planner.model_noise": 0,
    },
    "pets": {
        "agent.fewest_updates": 200,
        "agent.learning_rate": 0.01,
        "agent.rounds": 2,
        "planner.particles": 24,
    },
    "tdmpc2": {"agent.updates_per_decision": 1.5, "agent.learning_rate": 0.002, "agent.rounds": 3},
    "world-models": {
        "agent.vae_updates": 300,
        "agent.vae_refit_updates": 0,
        "agent.vae_learning_rate": 0.01,
        "agent.rnn_updates": 300,
        "agent.rnn_refit_updates": 100,
        "agent.learning_rate": 0.02,
        "agent.population": 16,
        "agent.fitness_episodes": 32,
        "agent.initial_std": 0.3,
        "agent.generations": 60,
    },
    "simple": {
        "agent.decisions_per_round": 1120,
        "agent.model_updates": 500,
        "agent.model_refit_updates": 200,
        "agent.pixel_logits": "free",
        "agent.pixel_weight": 10,
        "agent.image_shift": 0,
        "agent.entropy_weight": 0.05,
        "agent.entropy_floor": 0,
        "agent.weight_averaging": 0.9,
        "agent.rounds": 3,
        "agent.warm_up_updates": 400,
        "agent.learning_rate": 0.005,
        "agent.dream_starts": 32,
        "agent.rollout_steps": 4,
        "agent.dream_updates": 40,
        "agent.policy_learning_rate": 0.002,
        "agent.real_updates": 0,
    },
}
ODD_SIZES = {
    "planet": {"agent.belief_size": 13, "agent.head_layers": [7, 5], "env.image_size": 48},
    "pets": {"agent.members": 3, "agent.planning_members": 2, "agent.layers": [7, 5, 9]},
    "tdmpc2": {"agent.hidden_size": 13, "agent.latent_size": 24, "env.image_size": 27},
    "world-models": {"agent.memory_size": 13, "agent.mixtures": 1, "env.image_size": 24},
    "simple": {"agent.widths": [7, 9, 5], "env.image_size": 20, "env.image_width": 12},
}
_USED = "Line Cliff Mixed CountToOne CountUnevenly ScrambledInfo PaysTheAction"
# What an agent refuses, and the nearest task that it takes.
INSTEAD = {
    ("pets", "Mixed"): "Blind",
    ("tdmpc2", "Cliff"): "SmoothCliff",
    ("tdmpc2", "FrozenLake-v1"): "Blind",
    ("simple", "FrozenLake-v1"): "foreplan/Catch-v0",
    **{("simple", name): f"Seen{name}" for name in _USED.split()},
}


def train_run(env, out, overrides=(), *, agent, **options):
    return helpers.train_run(INSTEAD.get((agent, env), env), out, overrides, agent=agent, **options)


class Stop(Exception):
    pass


def stop_after(ticks):
    seen = []

    def watch(status):
        seen.append(status)
        if len(seen) > ticks:
            raise Stop

    return watch


def play(policy, env, seed=3):
    policy.reset(seed=seed)
    (observation, _), actions, over = env.reset(seed=seed), [], False
    while not over:
        actions.append(policy.act(observation))
        assert env.action_space.contains(actions[-1])
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        over = terminated or truncated
    return np.array(actions)


def searching(run, algorithm):
    small = {"horizon": 3, "population": 16} if isinstance(run.planner, fp.PolicyAlone) else {}
    return revise(run.planner, {"algorithm": algorithm, **small})


def without_times(run):
    return [{**row, "seconds": None} for row in run.folder.read_metrics()]


@pytest.mark.parametrize(
    ("agent", "env"), [(a, env) for a in LEARNERS for env in (GAMES if a == "simple" else TASKS)]
)
def test_learns_a_task(agent, tmp_path, env):
    settings, (untrained_at_most, trained) = SCHEDULE | LEARNS[agent], (GAMES | TASKS)[env]
    if agent != "simple":
        usual = 300 if env == "Bandit" else 16
        settings["agent.random_episodes"] = RANDOM_EPISODES.get((agent, env), usual)
    before = train_run(env, tmp_path, settings, agent=agent, steps=0)
    assert fp.evaluate(before).mean < untrained_at_most
    assert fp.evaluate(train_run(env, tmp_path, settings, agent=agent)).mean > trained


@pytest.mark.parametrize("env", ["Line", "Cliff", "Mixed", "CountToOne", "FrozenLake-v1"])
@every_agent
def test_acts_with_every_planner(agent, tmp_path, env):
    run = train_run(env, tmp_path, agent=agent)
    for algorithm in SEARCHES:
        policy = run.policy(searching(run, algorithm))
        first = play(policy, run.make_env())
        play(policy, run.make_env(), seed=4)
        assert np.array_equal(play(policy, run.make_env()), first)


@every_agent
def test_a_seed_fixes_everything_and_global_generators_are_left_alone(agent, tmp_path):
    def states():
        legacy = np.random.get_state()  # noqa: NPY002
        return torch.get_rng_state().tolist(), legacy[1].tolist(), legacy[2], random.getstate()

    first = train_run("Mixed", tmp_path / "a", agent=agent)
    torch.manual_seed(123)
    before = states()
    again = train_run("Mixed", tmp_path / "b", agent=agent)
    assert fp.evaluate(tmp_path / "b", 2).returns == fp.evaluate(first, 2).returns
    assert states() == before
    assert same_weights(first, again)
    assert not same_weights(first, train_run("Mixed", tmp_path / "c", agent=agent, seed=1))


@every_agent
def test_more_steps_later_equal_all_steps_at_once(agent, tmp_path):
    whole = train_run("Line", tmp_path / "whole", agent=agent, steps=48)
    half = train_run("Line", tmp_path / "halves", agent=agent, steps=24)
    assert not same_weights(whole, half)
    assert same_weights(whole, train_run("Line", tmp_path / "halves", agent=agent, steps=48))


@pytest.mark.parametrize("env", ["Mixed", "CountUnevenly"])
@every_agent
def test_a_stop_at_any_moment_resumes_to_the_same_run(agent, tmp_path, env):
    settings = {
        "train.checkpoint_seconds": 0,
        "train.evaluate_every": 3,
        "train.evaluation_episodes": 1,
        "agent.episodes_per_round": 2,
        "agent.rounds": 3,
    }
    if agent not in ("world-models", "simple"):  # which play with no planner
        settings["planner.warm_start"] = True
    whole = train_run(env, tmp_path / "whole", settings, agent=agent)
    stops = 0
    while True:
        try:
            watch = stop_after(3 if stops < 12 else 100)
            resumed = train_run(env, tmp_path / "parts", settings, agent=agent, watch=watch)
            break
        except Stop:
            stops += 1
    assert stops >= 10
    assert same_weights(whole, resumed)
    assert without_times(whole) == without_times(resumed)


@every_agent
def test_evaluating_does_not_change_what_is_learned(agent, tmp_path):
    often = train_run("Line", tmp_path / "a", {"train.evaluate_every": 1}, agent=agent)
    never = train_run("Line", tmp_path / "b", {"train.evaluate_every": 0}, agent=agent)
    assert sum(row["phase"] == "evaluate" for row in often.folder.read_metrics()) == 2
    assert same_weights(often, never)


@every_agent
def test_info_is_never_read(agent, tmp_path):
    plain = train_run("Line", tmp_path / "a", agent=agent)
    assert same_weights(plain, train_run("ScrambledInfo", tmp_path / "b", agent=agent))


@every_agent
def test_the_stored_action_is_the_executed_one(agent, tmp_path):
    amount = 1 if agent == "simple" else 20  # a chance, or a standard deviation
    run = train_run("PaysTheAction", tmp_path, {"agent.exploration": amount}, agent=agent)
    episode = read_tensors(run.folder.episode(1))
    assert torch.equal(episode["actions"].flatten().double(), episode["rewards"])
    assert episode["actions"].abs().max() == 1


@every_agent
def test_settings_and_weights_alone_act_alike_in_a_new_process(agent, tmp_path):
    run = train_run("Mixed", tmp_path / "run", ODD_SIZES[agent], agent=agent)
    (tmp_path / "copy").mkdir()
    for path in (run.folder.settings, run.folder.weights):
        shutil.copy(path, tmp_path / "copy")
    output, _ = start_command("eval", tmp_path / "copy", "--episodes", 2, "--json").communicate()
    assert json.loads(output)["returns"] == fp.evaluate(run, 2).returns


@every_agent
def test_a_task_that_it_cannot_take_is_refused_before_anything_is_written(agent, tmp_path):
    refused = [env for name, env in INSTEAD if name == agent] or ["Blackjack-v0"]
    for env in refused:
        with pytest.raises(fp.ForeplanError, match=r"use (pets|planet)|cannot make"):
            helpers.train_run(env, tmp_path / "run", agent=agent)
    assert not (tmp_path / "run").exists()


@every_agent
def test_dreams_reports_and_studies(agent, tmp_path):
    run = train_run("Line", tmp_path / "run", agent=agent)
    assert fp.dream(run).read_bytes().startswith(b"GIF" if agent == "simple" else b"\x89PNG")
    assert "what the model predicted" in fp.write_report(run.path).read_text()
    spec = {"runs": [run.path], "episodes": 2, "grid": {"particles": [1, 3]}}
    planner = searching(run, "mppi")
    spec["planner"] = planner.flat()
    del spec["planner"]["particles"]
    one, _, three, _ = fp.run_study(spec, tmp_path / "study").rows
    assert one["rollouts"] == three["rollouts"] == planner.rollouts
    assert three["model_steps"] == planner.replace(particles=3).model_steps > one["model_steps"]


@every_agent
@pytest.mark.parametrize("env", ["Mixed", "Cliff"])
@pytest.mark.filterwarnings("ignore:.*WARN")  # Gymnasium's advice on bounds and on registering
def test_its_dream_is_a_gymnasium_environment(agent, tmp_path, env):
    run = train_run(env, tmp_path, agent=agent)
    if agent == "tdmpc2":
        with pytest.raises(fp.ForeplanError, match="predicts no observations"):
            fp.DreamEnv(run)
        return
    dream = fp.DreamEnv(run.path)
    check_env(dream)
    real = dream.real_env()
    assert real.action_space == dream.action_space
    assert real.reset(seed=0)[0] in dream.observation_space
    dream.reset(seed=0)
    ends = [any(dream.step(dream.action_space.sample())[2:4]) for _ in range(30)]
    assert ends[7 if env == "Mixed" else 29]


@every_agent
def test_trains_and_plans_in_bf16_whatever_the_size(agent, tmp_path):
    run = train_run("Mixed", tmp_path, {"compute.precision": "bf16"}, agent=agent)
    for population in (16, 3000):
        planner = searching(run, "cem").replace(population=population, iterations=1)
        env = run.make_env()
        assert env.action_space.contains(run.policy(planner).act(env.reset(seed=0)[0]))
