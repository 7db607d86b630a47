"""The plain JAX program: one contraction a step in our order, rows first, axes merged, no rescaling."""

import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.layout import arranger, pairing
from pgmjax.contraction.network import volume


def plain_marginals(program, tables):
    """A function of (rows, fixed indices) codes that gives each of the task's marginals."""
    network = program.network
    rows_index = len(network.sizes)

    def run(codes):
        sizes = (*network.sizes, len(codes))
        tensors, layouts = [jnp.ones(())], [()]
        for tensor, free in zip(program.inputs, program.indices[1:]):
            scope, table = network.scopes[tensor], network.tables[tensor]
            fixed = tuple(index for index in scope if index in network.fixed)
            array = tables.scaled[tables.bounds[table] : tables.bounds[table + 1]]
            array = arranger(tuple(i for i in scope if i in free + fixed), [fixed, free], sizes)(array)
            place = np.zeros((), np.int32)
            for index in fixed:
                place = place * sizes[index] + codes[:, network.fixed.index(index)]
            tensors.append(jnp.asarray(array)[place])
            layouts.append((rows_index,) * bool(fixed) + free)
        for out, a, b in program.steps:
            roles = pairing(layouts[a], layouts[b], (rows_index, *program.indices[out]))
            x = arranger(layouts[a], [roles.batch, roles.left, roles.summed, roles.summed_left], sizes)(tensors[a])
            y = arranger(layouts[b], [roles.batch, roles.summed, roles.right, roles.summed_right], sizes)(tensors[b])
            swap = rows_index in roles.right
            first, second = (roles.right, roles.left) if swap else (roles.left, roles.right)
            product = jnp.einsum(f"bmki,bknj->b{'nm' if swap else 'mn'}", x, y, precision="highest")
            layout = roles.batch + first + second
            rows_first = tuple(sorted(layout, key=lambda index: index != rows_index))
            tensors.append(arranger(layout, [rows_first], sizes)(product))
            layouts.append(rows_first)
        outputs = [tensors[t].reshape(-1, volume(program.indices[t], sizes)) for t in program.outputs]
        return [output / output.sum(1, keepdims=True) for output in outputs]

    return run
