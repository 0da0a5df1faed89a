"""How many bits the debugger takes a layer's weights to have."""

import numpy as np
import onnx_ir as ir
import pytest

from workbench.debugger.formats import weight_bits


@pytest.mark.parametrize(("divisor", "is_two_bits"), [([1, 4, 16, 64], True), ([8], False), (2, False)])
def test_only_the_unpacking_of_a_two_bit_table_counts_as_two_bits(divisor, is_two_bits):
    constant = ir.val("divisor", const_value=ir.tensor(np.array(divisor, np.float32)))
    division = ir.node("Div", [ir.val("x"), constant])
    assert (weight_bits([division, ir.node("Floor", division.outputs)]) == 2) == is_two_bits
