"""A plain FastAPI handler around SB3's `predict`: `python -m benchmarks.fastapi_peer def|async PORT`."""

import sys

import gymnasium
import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from stable_baselines3 import DQN


class Spaces(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (17,)), gymnasium.spaces.Discrete(2)


class Question(BaseModel):
    observation: list[float]


def main(kind, port):
    torch.set_num_threads(1)
    app, model = FastAPI(), DQN("MlpPolicy", Spaces(), buffer_size=1, device="cpu")

    def decide(question: Question):
        return {"action": int(model.predict(np.array(question.observation, np.float32), deterministic=True)[0])}

    async def decide_inline(question: Question):
        return decide(question)

    app.post("/decide")(decide if kind == "def" else decide_inline)
    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False, log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
