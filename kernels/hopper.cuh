// Hopper's barriers, bulk copies and clusters.
#pragma once
#include "shared_memory.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// True in one lane of a whole warp. Under it, unlike under `lane == 0`, a copy compiles without a loop over lanes.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// An address that the compiler keeps. It would otherwise derive it from a slow special register at each use.
INLINE u32 held(u32 address) { return __shfl_sync(ALL_LANES, address, 0); }

INLINE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes fresh barriers visible to the copy engine and to the cluster.
INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// A place in a ring of stages, each with a barrier for being full and one for being empty.
struct Turns {
  u32 barriers, stages, stage = 0, parity = 0;

  INLINE u32 full(u32 of_stage) const { return barriers + 16 * of_stage; }
  INLINE u32 empty(u32 of_stage) const { return full(of_stage) + 8; }

  INLINE void advance(u32 count = 1) {
    if ((stage += count) >= stages) stage -= stages, parity ^= 1;
  }
};

INLINE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The same shared address in block `rank` of the cluster.
INLINE u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void barrier_arrive_in(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

INLINE void store_float_in(u32 address, u32 rank, float value) {
  asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(in_block(address, rank)), "f"(value) : "memory");
}

INLINE void store_floats_in(u32 address, u32 rank, const float* v) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(in_block(address, rank)), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
               : "memory");
}

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// These wait for the cluster without ordering memory, so that stores to y need not drain first.
INLINE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
INLINE void meet_cluster() { arrive_at_cluster(), await_cluster(); }

// Waits for the block's first `warps` warps only.
INLINE void sync_warps(u32 warps) { asm volatile("bar.sync 1, %0;" ::"r"(32 * warps) : "memory"); }

INLINE void sync_warpgroup(u32 group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

INLINE void copy_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// The same for bytes that are read once, which then push nothing else out of L2.
INLINE void stream_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "{.reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], once;}" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Copies the map's box at (row, column). What lies outside the matrix arrives as zeros.
INLINE void copy_box(u32 to, const TensorMap& map, u32 row, u32 column, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
               "l"(&map), "r"(column), "r"(row), "r"(barrier)
               : "memory");
}

// Copies a box of whole tiles, from a map of [strips][tiles][a tile's words].
INLINE void copy_tile_box(u32 to, const TensorMap& map, u32 strip, u32 tile, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3}], [%4];" ::"r"(to),
               "l"(&map), "r"(tile), "r"(strip), "r"(barrier)
               : "memory");
}

// The same three copies, to one address and one barrier in each block whose rank has a bit in `ranks`.
#define MULTICAST ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"

INLINE void multicast_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u16 ranks) {
  asm volatile("cp.async.bulk" MULTICAST " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(ranks) : "memory");
}

INLINE void multicast_box(u32 to, const TensorMap& map, u32 row, u32 column, u32 barrier, u16 ranks) {
  asm volatile("cp.async.bulk.tensor.2d" MULTICAST " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(column), "r"(row),
               "r"(barrier), "h"(ranks)
               : "memory");
}

INLINE void multicast_tile_box(u32 to, const TensorMap& map, u32 strip, u32 tile, u32 barrier, u16 ranks) {
  asm volatile("cp.async.bulk.tensor.3d" MULTICAST " [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(tile), "r"(strip),
               "r"(barrier), "h"(ranks)
               : "memory");
}

// Makes this thread's stores to shared memory visible to the copy engine.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Writes the map's box at (row, column), less what lies outside the matrix.
INLINE void store_box(const TensorMap& map, u32 row, u32 column, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;" ::"l"(&map),
               "r"(column), "r"(row), "r"(from)
               : "memory");
}

// Until all but the last few of this thread's boxes have left shared memory.
template <int PENDING> INLINE void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

INLINE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
