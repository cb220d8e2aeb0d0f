"""Every layer gets a plan that the kernel can run."""

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrnn.engines.fused._plan import LARGEST_TEAM, MOST_UNITS, WARP, choose


@settings(max_examples=300)
@given(
    gates=st.sampled_from([(1, 1), (3, 1), (4, 1), (1, 3), (1, 4)]),
    units=st.integers(1, MOST_UNITS),
    rows=st.integers(1, 2000),
    sweeps=st.integers(1, 4),
    processors=st.integers(LARGEST_TEAM, 144),
)
def test_the_work_divides_evenly_and_fits(gates, units, rows, sweeps, processors):
    plan = choose(*gates, units, rows, sweeps, processors)
    elements = plan.rows * plan.units
    assert units <= plan.width < units + 128
    assert plan.blocks <= (8 if plan.clustered else processors)
    assert elements % (WARP if elements < plan.threads else plan.threads) == 0
    assert plan.warps % plan.slabs == 0 and plan.depth % (16 * plan.slabs) == 0
    assert plan.height % (16 * plan.warps // plan.slabs) == 0 and plan.depth % plan.segment == 0
    assert plan.height * plan.depth // 2 <= 128 * plan.threads  # Registers for weights.
