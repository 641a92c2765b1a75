"""Give your own model the commands of a trained run."""

import tank

import foreplan as fp

small = {"planner.horizon": 3, "planner.population": 32, "planner.elites": "count:4"}
run = fp.adopt(tank.make_model, tank.make_env, "runs/tank-model", overrides=small)
print(
    *fp.diagnose(run, episodes=8, stretch=6, large={"horizon": 3, "iterations": 3}).verdict,
    sep="\n",
)
print(*fp.tune(run, episodes=6, minutes=0.1).verdict, sep="\n")
