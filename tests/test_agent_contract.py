"""What every agent must do."""

import json
import random
import shutil
from importlib.metadata import entry_points

import numpy as np
import pytest
import torch
from helpers import same_weights, start_command, train_run

import foreplan as fp
from foreplan.core.tensor_files import read_tensors
from foreplan.planning.presets import ALGORITHMS, revise

pytestmark = pytest.mark.parametrize("agent", sorted(entry_points(group="foreplan.agents").names))

LEARNS = {
    "agent.random_episodes": 16,
    "agent.episodes_per_round": 8,
    "agent.updates_per_round": 250,
    "agent.learning_rate": 0.01,
    "agent.batch_size": 32,
    "agent.rounds": 4,
    "planner.model_noise": 0,
}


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


def without_times(run):
    return [{**row, "seconds": None} for row in run.folder.read_metrics()]


@pytest.mark.parametrize(
    ("env", "untrained_at_most", "trained"), [("Line", -14, -5), ("Cliff", 12, 27)]
)
def test_learns_a_task(agent, tmp_path, env, untrained_at_most, trained):
    before = train_run(env, tmp_path, LEARNS, agent=agent, steps=0)
    assert fp.evaluate(before).mean < untrained_at_most
    assert fp.evaluate(train_run(env, tmp_path, LEARNS, agent=agent)).mean > trained


@pytest.mark.parametrize("env", ["Line", "Cliff", "Mixed", "CountToOne", "FrozenLake-v1"])
def test_acts_with_every_planner(agent, tmp_path, env):
    run = train_run(env, tmp_path, agent=agent)
    for algorithm in ALGORITHMS:
        policy = run.policy(revise(run.planner, {"algorithm": algorithm}))
        first = play(policy, run.make_env())
        play(policy, run.make_env(), seed=4)
        assert np.array_equal(play(policy, run.make_env()), first)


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


def test_more_steps_later_equal_all_steps_at_once(agent, tmp_path):
    whole = train_run("Line", tmp_path / "whole", agent=agent, steps=48)
    half = train_run("Line", tmp_path / "halves", agent=agent, steps=24)
    assert not same_weights(whole, half)
    assert same_weights(whole, train_run("Line", tmp_path / "halves", agent=agent, steps=48))


@pytest.mark.parametrize("env", ["Mixed", "CountUnevenly"])
def test_a_stop_at_any_moment_resumes_to_the_same_run(agent, tmp_path, env):
    settings = {
        "train.checkpoint_seconds": 0,
        "train.evaluate_every": 3,
        "train.evaluation_episodes": 1,
        "planner.warm_start": True,
        "agent.episodes_per_round": 2,
        "agent.rounds": 3,
    }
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


def test_evaluating_does_not_change_what_is_learned(agent, tmp_path):
    often = train_run("Line", tmp_path / "a", {"train.evaluate_every": 1}, agent=agent)
    never = train_run("Line", tmp_path / "b", {"train.evaluate_every": 0}, agent=agent)
    assert sum(row["phase"] == "evaluate" for row in often.folder.read_metrics()) == 2
    assert same_weights(often, never)


def test_info_is_never_read(agent, tmp_path):
    plain = train_run("Line", tmp_path / "a", agent=agent)
    assert same_weights(plain, train_run("ScrambledInfo", tmp_path / "b", agent=agent))


def test_the_stored_action_is_the_executed_one(agent, tmp_path):
    run = train_run("PaysTheAction", tmp_path, {"agent.exploration": 2}, agent=agent)
    episode = read_tensors(run.folder.episode(1))
    assert torch.equal(episode["actions"][:, 0].double(), episode["rewards"])
    assert episode["actions"].abs().max() == 1


def test_settings_and_weights_alone_act_alike_in_a_new_process(agent, tmp_path):
    odd = {"agent.belief_size": 13, "agent.head_layers": [7, 5], "env.image_size": 48}
    run = train_run("Mixed", tmp_path / "run", odd, agent=agent)
    (tmp_path / "copy").mkdir()
    for path in (run.folder.settings, run.folder.weights):
        shutil.copy(path, tmp_path / "copy")
    output, _ = start_command("eval", tmp_path / "copy", "--episodes", 2, "--json").communicate()
    assert json.loads(output)["returns"] == fp.evaluate(run, 2).returns
