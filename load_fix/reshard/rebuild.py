"""Lets a constructor run again on the same objects."""

from collections.abc import Callable


def restorer(*objects: object) -> Callable[[], None]:
    """What it returns gives them back the attributes that they have now, and no others. That frees
    the weights of an earlier attempt."""
    as_given = [(each, dict(vars(each))) for each in objects]

    def restore() -> None:
        for each, attributes in as_given:
            vars(each).clear()
            vars(each).update(attributes)

    return restore
