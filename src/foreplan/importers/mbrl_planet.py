"""mbrl-lib's PlaNet."""

from pathlib import Path

from torch import Tensor

from foreplan.envs.make import EnvSettings
from foreplan.importers.imported import Imported, linear
from foreplan.importers.mbrl_config import Config

_CODER = "senses.image.coder"
_DECONVS = "0.0", "1.0", "2.0", "3"
_LAYERS = {
    "dynamics.embed.0": "belief_model.embedding_layer.0",
    "posterior_head.1": "posterior_transition_model.2",
    f"{_CODER}.widen": "decoder.fc",
    **{f"dynamics.prior_head.{n}": f"prior_transition_model.{n}" for n in (0, 2)},
    **{f"dynamics.reward_head.{n}": f"reward_model.{n}" for n in (0, 2, 4)},
    **{f"{_CODER}.convs.{n}": f"encoder.convs.{n}.0" for n in range(4)},
    **{f"{_CODER}.deconvs.{n}": f"decoder.deconvs.{name}" for n, name in enumerate(_DECONVS)},
}


def recognises(weights: dict[str, Tensor]) -> bool:
    return "belief_model.rnn.weight_hh" in weights


def convert(theirs: dict[str, Tensor], folder: Path, env: str | None) -> Imported:
    config, ours = Config(folder), dict[str, Tensor]()
    for our_name, their_name in _LAYERS.items():
        ours |= linear(our_name, their_name, theirs)
    for side, layer in (("ih", "from_input"), ("hh", "from_state")):
        for part in ("weight", "bias"):
            ours[f"dynamics.cell.{layer}.{part}"] = theirs[f"belief_model.rnn.{part}_{side}"]
    hidden, belief = theirs["prior_transition_model.0.weight"].shape
    latent = len(theirs["prior_transition_model.2.weight"]) // 2
    # Their decoder reads [s, h], and ours [h, s].
    ours[f"{_CODER}.widen.weight"] = theirs["decoder.fc.weight"].roll(-latent, 1)
    first, bias = (theirs[f"posterior_transition_model.0.{part}"] for part in ("weight", "bias"))
    evidence = first[:, belief:]
    if "encoder.fc.weight" in theirs:  # no activation follows it, so it joins the next layer
        bias = bias + evidence @ theirs["encoder.fc.bias"]
        evidence = evidence @ theirs["encoder.fc.weight"]
    ours |= {
        "expectation.weight": first[:, :belief],
        "evidence.weight": evidence,
        "evidence.bias": bias,
    }

    planner, notes = config.planner("mbrl-lib-planet")
    changes = {
        **planner,
        "agent.belief_size": belief,
        "agent.latent_size": latent,
        "agent.hidden_size": hidden,
        "agent.embed_size": len(theirs["belief_model.embedding_layer.0.weight"]),
        "agent.head_layers": [len(theirs[f"reward_model.{n}.weight"]) for n in (0, 2)],
        "agent.conv_depths": [len(theirs[f"encoder.convs.{n}.0.weight"]) for n in range(4)],
        "agent.deconv_depths": [len(theirs[f"decoder.deconvs.{n}.weight"]) for n in _DECONVS],
        "agent.min_std": config.of_model("min_std", 0.1),
        "agent.pixel_bits": config.get("overrides.env_cfg.bit_depth", 5),
    }
    if repeat := config.get("overrides.env_cfg.frame_skip"):
        changes["env.action_repeat"] = repeat
    task = EnvSettings(id=env or config.env(), pixels=True)
    return Imported("mbrl-lib PlaNet", "planet", task, changes, ours, notes)
