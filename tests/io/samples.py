"""Small files for the tests of the readers and the command line, and the numbers that they hold."""

import numpy as np

# The rows of `yield` are out of order, and its parents differ in size, so that no transposition can pass.
GARDEN = """\
network garden {
}
variable rain {
  type discrete [ 2 ] { TRUE, FALSE };
}
variable pests {
  type discrete [ 3 ] { None, NA, >=5 };
}
variable yield {
  type discrete [ 2 ] { 1, 0 };
}
probability ( rain ) {
  table 0.25, 0.75;
}
probability ( pests | rain ) {
  (TRUE) 0.5, 0.5, 0.0;
  (FALSE) 0.2, 0.3, 0.5;
}
probability ( yield | pests, rain ) {
  (NA, FALSE) 0.4, 0.6;
  (None, TRUE) 0.9, 0.1;
  (>=5, TRUE) 0.3, 0.7;
  (None, FALSE) 0.8, 0.2;
  (NA, TRUE) 0.6, 0.4;
  (>=5, FALSE) 0.05, 0.95;
}
"""
RAIN = np.array([0.25, 0.75])
PESTS = np.array([[0.5, 0.5, 0.0], [0.2, 0.3, 0.5]])
YIELD = np.array([[[0.9, 0.1], [0.8, 0.2]], [[0.6, 0.4], [0.4, 0.6]], [[0.3, 0.7], [0.05, 0.95]]])
GARDEN_JOINT = np.einsum("r,rp,pry->rpy", RAIN, PESTS, YIELD)

# Two factors of one shape, an unsorted scope, a constant, and a variable that is in no factor.
FIELD = """\
MARKOV
4
2 3 2 2
4
2 0 1
2 2 1
2 2 0
0

6
1 2 3
4 5 0
6
7 1 1
2 2 3
4
1 0.5
2 4
1
10
"""
FIELD_TABLES = [[[1, 2, 3], [4, 5, 0]], [[7, 1, 1], [2, 2, 3]], [[1, 0.5], [2, 4]], 10]
FIELD_JOINT = np.einsum("ab,cb,ca,,d->abcd", *FIELD_TABLES, np.ones(2))

BAYES = """\
BAYES
3
2 3 2
3
1 0
1 1
3 1 0 2

2
0.25 0.75

3
0.1 0.6 0.3

12
0.9 0.1 0.8 0.2 0.65 0.35 0.5 0.5 0.2 0.8 0.05 0.95
"""


def write(folder, name, text):
    """A new file that holds exactly this text or these bytes."""
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def changed(text, old, new):
    """The text with the first `old` replaced, which must be there."""
    assert old in text
    return text.replace(old, new, 1)
