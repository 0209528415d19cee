// This thread's `lid` in its threadgroup, and its `task`: the row, or the
// part of a row, that it shares with LANES `threads` in all.

uint lid = simdgroup_index_in_threadgroup * xent::SIMD_SIZE +
    thread_index_in_simdgroup;
uint group = threadgroup_position_in_grid.y * threadgroups_per_grid.x +
    threadgroup_position_in_grid.x;
uint task = group * (THREADS / LANES) + lid / LANES;
xent::RowThreads threads = {lid % LANES, LANES};
