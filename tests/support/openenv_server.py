"""A guessing game on a real OpenEnv server: python openenv_server.py PORT SESSIONS text|number"""

import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Text(Action):
    message: str


class Number(Action):
    value: int
    confidence: float


class Hint(Observation):
    hint: str


class Guess(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, highest=9, **_):
        self.secret = random.Random(seed).randint(1, highest)
        return Hint(hint=f"1-{highest}?" if highest > 1 else "")

    def step(self, action, **_):
        guess = action.value if isinstance(action, Number) else len(action.message.encode())
        hit = guess == self.secret
        return Hint(hint="more" if guess < self.secret else "less", reward=-abs(guess - self.secret), done=hit)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    port, sessions, action = sys.argv[1:]
    app = create_fastapi_app(Guess, {"text": Text, "number": Number}[action], Hint, max_concurrent_envs=int(sessions))
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")
