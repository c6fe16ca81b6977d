"""The doctor's prompts: beginnings of stories, each of which no cache has seen.

A story can go on in many ways, so a greedy answer depends on the weights and on all of the prompt.
An answer that any model knows, such as a count to ten, would hide both. The price is that rounding
sometimes tips a near tie, so no check takes one difference for a fault.
"""

import random

# At most a token for each character, so with its answer this fits a context of 128.
SHORT_CHARACTERS = 100

_PEOPLE = ("A baker", "The pilot", "An old judge", "My aunt", "A thief", "The mayor", "A nurse")
_DEEDS = ("sold", "buried", "painted", "lost", "repaired", "stole", "found", "carried", "drew")
_THINGS = ("a clock", "the map", "two goats", "a violin", "the key", "a ladder", "some letters")
_PLACES = ("in Lisbon", "at sea", "by the mill", "at dawn", "in the snow", "on a train", "at home")
_OPENINGS = ("Nobody knew that", "Years later,", "That was why", "The next day,", "Worse still,")


def story(characters: int = SHORT_CHARACTERS) -> str:
    """No longer than `characters`, unless that is too few for its number and its last words."""
    text, opening = f"Tale {random.randrange(10**9)}.", random.choice(_OPENINGS)
    while True:
        sentence = " ".join(map(random.choice, (_PEOPLE, _DEEDS, _THINGS, _PLACES)))
        if len(f"{text} {sentence}. {opening}") > characters:
            return f"{text} {opening}"
        text += f" {sentence}."
