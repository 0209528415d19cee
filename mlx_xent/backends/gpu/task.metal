// This thread's `place` and `lid` in its threadgroup, and the `task` that it
// shares with LANES threads.

xent::Place place = {
    thread_index_in_simdgroup,
    simdgroup_index_in_threadgroup,
    THREADS / xent::SIMD_SIZE};
uint lid = place.simd_id * xent::SIMD_SIZE + place.lane;
uint group = threadgroup_position_in_grid.y * threadgroups_per_grid.x +
    threadgroup_position_in_grid.x;
uint task = group * (THREADS / LANES) + lid / LANES;
