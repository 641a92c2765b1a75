"""Train on your own environment, watch it in TensorBoard, and deploy the controller."""

import importlib.util

import tank

import foreplan as fp

watch = {"train.tensorboard": importlib.util.find_spec("tensorboard") is not None}
fp.train("pets", tank.make_env, "runs/tank", steps=400, overrides=watch)
print(*fp.evaluate("runs/tank", episodes=5).summary(), sep="\n")

policy, plant = fp.load("runs/tank").policy(), tank.Tank()
policy.warm_up()
policy.reset(seed=0)
level, _ = plant.reset(seed=0)
for _ in range(50):
    level, *_ = plant.step(policy.act(level))
print(f"Level: {level[0]:.2f}")
