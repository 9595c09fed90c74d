"""Ways to spoil a night's table. Each takes the table, a mask of its newest rows, and a random generator."""

import numpy as np


def _newest(column, change):
    return lambda table, is_new, random: table.assign(**{column: table[column].mask(is_new, change(table[column]))})


def _whole(column, change):
    return lambda table, is_new, random: table.assign(**{column: change(table[column])})


def _shuffled(column):
    return lambda table, is_new, random: table.assign(**{column: random.permutation(table[column])})


def _shuffled_within_shops(table, is_new, random):
    return table.assign(sales=table.groupby("shop").sales.transform(random.permutation))


def _swapped(table, is_new, random):
    return table.rename(columns={"temperature": "price", "price": "temperature"})


def _in_fahrenheit(celsius):
    return 1.8 * celsius + 32


def _emptied(values):
    return values * np.nan


def _reversed(kinds):
    return kinds.replace({"high": "low", "low": "high", "yes": "no", "no": "yes"})


SPOILED = {
    "labels shuffled": _shuffled("sales"),
    "labels shuffled within shops": _shuffled_within_shops,
    "the newest labels × 100": _newest("sales", lambda sales: 100 * sales),
    "the newest labels all 0": _newest("sales", lambda sales: 0),
    "a column in °F": _whole("temperature", _in_fahrenheit),
    "a column in °F, in the newest rows": _newest("temperature", _in_fahrenheit),
    "two columns swapped": _swapped,
    "a column emptied": _whole("footfall", _emptied),
    "a column emptied, in the newest rows": _newest("footfall", _emptied),
}
SPOILED_RARE = {"a rare class's labels shuffled": _shuffled("kind"), "a rare class reversed": _whole("kind", _reversed)}
SPOILED_KINDS = {
    "labels reversed": _whole("kind", _reversed),
    "labels reversed, in the newest rows": _newest("kind", _reversed),
    "a class gone": lambda table, is_new, random: table[table.kind != "bad"],
}
