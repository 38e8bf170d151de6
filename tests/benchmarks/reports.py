"""What the benchmarks that have tables of their own share: their options' checks, and Markdown."""

import argparse
import json


def positive(kind):
    def parse(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    parse.__name__ = kind.__name__  # for argparse's own message
    return parse


def model_width(text):
    if int(text) <= 0 or int(text) % 64:
        raise argparse.ArgumentTypeError(f"must be a multiple of 64, which is the width of a head, not {text}")
    return int(text)


def table(titles, rows):
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    lines = [titles, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def write_json(path, figures):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(figures, indent=2) + "\n")
