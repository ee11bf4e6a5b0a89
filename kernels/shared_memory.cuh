// Shared memory through 32-bit addresses, and the asynchronous copies of sm_80.
#pragma once
#include "common.cuh"

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

#define DEFINE_LOAD(BITS)                                                            \
  INLINE u32 load_shared_u##BITS(u32 at) {                                           \
    u32 value;                                                                       \
    asm volatile("ld.shared.u" #BITS " %0, [%1];" : "=r"(value) : "r"(at) : "memory"); \
    return value;                                                                    \
  }
DEFINE_LOAD(8)
DEFINE_LOAD(16)
DEFINE_LOAD(32)
#undef DEFINE_LOAD

INLINE uint2 load_shared_pair(u32 at) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(at) : "memory");
  return v;
}

INLINE void load_shared_quad(u32* to, u32 at) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(at)
               : "memory");
}

INLINE void store_shared_u16(u32 at, u32 value) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(at), "r"(value) : "memory");
}

INLINE void store_shared_u32(u32 at, u32 value) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(at), "r"(value) : "memory");
}

INLINE void store_shared_pair(u32 at, uint2 v) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(at), "r"(v.x), "r"(v.y) : "memory");
}

INLINE void store_shared_floats(u32 at, const float* v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(at), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
               : "memory");
}

// Four 8 x 8 matrices of 16-bit values; lanes 8i to 8i + 7 give the rows' addresses of matrix i.
INLINE void load_matrices(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// The same, with each matrix transposed.
INLINE void load_transposed_matrices(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// Copies 16 bytes that are read once, past L1.
INLINE void copy_async(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same, and brings the rest of their line into L2, for runs that are shorter than one.
INLINE void copy_async_with_line(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Copies 16 bytes, or writes zeros and reads nothing.
INLINE void copy_async_or_zero(u32 to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
