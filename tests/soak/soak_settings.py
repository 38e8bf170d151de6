"""What the soaks of faults draw for each job: its settings between pods, and the seed of its collectives."""

import dataclasses
import itertools
import json


@dataclasses.dataclass(frozen=True)
class Settings:
    layout: tuple  # the ranks of each pod
    seed: int
    compression: str = "none"
    encryption: str = "none"

    def __str__(self):
        return f"ranks {self.layout}, compression {self.compression} and encryption {self.encryption}"

    def spec(self):
        """The job's fields."""
        return {"aggregation": {"compression": self.compression}, "encryption": self.encryption}

    def rank_argument(self):
        """For support.random_collectives."""
        return json.dumps({"layout": self.layout, "seed": self.seed, "is_compressed": self.compression != "none"})


def draw_settings(layouts, rng):
    """The jobs of several pods take all pairs of settings in a random order, so three of them have each setting."""
    pairs = list(itertools.product(["none", "bfloat16"], ["none", "tls"]))
    drawn = itertools.cycle(rng.sample(pairs, len(pairs)))
    return [Settings(layout, rng.getrandbits(32), *(next(drawn) if len(layout) > 1 else ())) for layout in layouts]
