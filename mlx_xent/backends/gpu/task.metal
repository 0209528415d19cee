// This thread's `lid` in its threadgroup, and the `task` that it shares with
// its `team` of LANES threads.

uint lid = simdgroup_index_in_threadgroup * xent::SIMD_SIZE +
    thread_index_in_simdgroup;
uint group = threadgroup_position_in_grid.y * threadgroups_per_grid.x +
    threadgroup_position_in_grid.x;
uint task = group * (THREADS / LANES) + lid / LANES;
xent::Team team = {lid % LANES, LANES};
