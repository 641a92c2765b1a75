"""One generation of World Models' dream rollouts, beside plain eager PyTorch and the ceiling."""

import torch
from side_by_side import count_flops, matrix_ceiling, median_seconds

from foreplan.agents.world_models.config import recipe
from foreplan.agents.world_models.dream import Dream
from foreplan.agents.world_models.model import DreamWorld, Network
from foreplan.compute.hardware import Compute, ComputeSettings, platform_name
from foreplan.core.actions import DiscreteActions
from foreplan.core.observations import ObservationSpace, Part
from foreplan.core.streams import generator
from foreplan.envs.doom import TAKE_COVER
from foreplan.envs.make import EnvSettings

SCREEN = ObservationSpace(parts=[Part(path=(), kind="image", shape=(120, 160, 3))])
STEPS = 40


def row(preset: str, compute: Compute, ceiling: float) -> str:
    settings = recipe(preset, EnvSettings(id=TAKE_COVER)).agent
    network = Network(settings, SCREEN, DiscreteActions(size=3))
    population, episodes = settings.population, settings.fitness_episodes
    candidates = torch.randn(population, len(network.controller.weights)) / 10
    starts = DreamWorld(network, network.memory).initial(episodes)

    def generation(compute: Compute):
        dream = Dream(network, compute, population * episodes, STEPS * settings.generations)
        return lambda: dream.returns(candidates, starts, episodes, STEPS, generator(0))

    plain = generation(Compute(ComputeSettings(precision="fp32", compile="off")))
    seconds = median_seconds({"ours": generation(compute)}, 15)["ours"]
    share = count_flops(unpacked(network, candidates, episodes)) * STEPS / seconds / ceiling
    eager = median_seconds({"plain": plain}, 5)["plain"]
    size = f"{population} × {episodes} dreams, {settings.memory_size} units"
    return f"| `{preset}`: {size} | {1000 * seconds:.0f} ms | {share:.0%} | {1000 * eager:.0f} ms |"


def unpacked(network: Network, candidates: torch.Tensor, episodes: int):
    """One step with the plain layers, whose products PyTorch can count."""
    world, rows = DreamWorld(network, network.memory), len(candidates) * episodes
    action, noise = torch.zeros(rows, dtype=torch.int64), torch.zeros(rows, world.noise_size)
    return lambda: world.imagine(world.initial(rows), action, noise)


if __name__ == "__main__":
    compute = Compute(ComputeSettings())
    ceiling = matrix_ceiling(compute.precision)
    print(f"{platform_name()}, {torch.get_num_threads()} threads")
    print(f"Matrix ceiling: {compute.precision} {ceiling / 1e9:.0f} GFLOP/s")
    print(f"| {STEPS} steps of Doom | foreplan | Share of the limit | Not compiled, fp32 |")
    print("|---|---|---|---|")
    for preset in ("paper", "fast"):
        print(row(preset, compute, ceiling))
