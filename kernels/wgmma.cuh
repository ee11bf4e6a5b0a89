// Hopper's warpgroup tensor core instructions: 64 outputs x TOKENS, with the weights mostly in registers,
// and x in shared memory as rows of 128 bytes under the 128-byte swizzle.
#pragma once
#include "common.cuh"

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING = 0> INLINE void wgmma_await() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of the sums across a wait.
template <class Sum, int N> INLINE void pin(Sum (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    if constexpr (std::is_same_v<Sum, int>) asm volatile("" : "+r"(sums[i])::"memory");
    else asm volatile("" : "+f"(sums[i])::"memory");
  }
}

// Eight tokens every 1024 bytes. Adding 2 moves it 16 columns on.
INLINE u64 describe_x(u32 address) { return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

// Weights in shared memory as unswizzled matrices of 8 rows x 16 bytes: so many bytes apart along the inputs, and the outputs.
INLINE u64 describe_weights(u32 address, u32 along, u32 down) { return (address & 0x3ffff) >> 4 | along / 16 << 16 | u64(down / 16) << 32; }

template <class T, int TOKENS> INLINE void dense_wgmma(float* c, const u32* a, u64 x);
template <class T, int TOKENS, int HALF> INLINE void sparse_wgmma_from_shared(float* c, u64 weights, u32 places, u64 x);
template <class T, int TOKENS> INLINE void sparse_wgmma(float* c, const u32* a, u32 places, u64 x);
// For FP8 with sums of float, and int8 with sums of int.
template <int TOKENS, class Sum> INLINE void dense_byte_wgmma(Sum* c, const u32* a, u64 x);
template <int TOKENS, class Sum> INLINE void sparse_byte_wgmma(Sum* c, const u32* a, u32 places, u64 x);

// Inline PTX numbers its operands, so the lists for each size are spelled out.
#define NAMES_4 "%0,%1,%2,%3"
#define NAMES_8 NAMES_4 ",%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64 NAMES_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55" \
  ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_96 NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87" \
  ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_128 NAMES_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115" \
  ",%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(R, i) R(c[i]), R(c[i + 1]), R(c[i + 2]), R(c[i + 3])
#define SUMS_8(R, i) SUMS_4(R, i), SUMS_4(R, i + 4)
#define SUMS_16(R, i) SUMS_8(R, i), SUMS_8(R, i + 8)
#define SUMS_32(R, i) SUMS_16(R, i), SUMS_16(R, i + 16)
#define SUMS_64(R, i) SUMS_32(R, i), SUMS_32(R, i + 32)
#define SUMS_96(R, i) SUMS_64(R, i), SUMS_32(R, i + 64)
#define SUMS_128(R, i) SUMS_64(R, i), SUMS_64(R, i + 64)

// The dense form takes 16 columns. The sparse one takes all 64 of a tile, as two instructions.
#define DEFINE_WGMMA(T, TOKENS, SUMS, FIRST_A, X, SECOND_A, SECOND_X, PLACES)                                      \
  template <> INLINE void dense_wgmma<T, TOKENS>(float* c, const u32* a, u64 x) {                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #TOKENS "k16.f32." #T "." #T " {" NAMES_##SUMS "}, {" FIRST_A \
                 "}, " X ", 1, 1, 1, 0;"                                                                           \
                 : SUMS_##SUMS("+f", 0)                                                                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(x));                                            \
  }                                                                                                                \
  template <> INLINE void sparse_wgmma<T, TOKENS>(float* c, const u32* a, u32 places, u64 x) {                     \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #TOKENS "k32.f32." #T "." #T " {" NAMES_##SUMS "}, {"      \
                 FIRST_A "}, " X ", " PLACES ", 0, 1, 1, 1, 0;"                                                    \
                 "wgmma.mma_async.sp.sync.aligned.m64n" #TOKENS "k32.f32." #T "." #T " {" NAMES_##SUMS "}, {"      \
                 SECOND_A "}, " SECOND_X ", " PLACES ", 1, 1, 1, 1, 0;"                                            \
                 : SUMS_##SUMS("+f", 0)                                                                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(x), "r"(a[4]), "r"(a[5]), "r"(a[6]), "r"(a[7]), \
                   "l"(x + 4), "r"(places));                                                                       \
  }
#define DEFINE_WGMMAS(...) DEFINE_WGMMA(f16, __VA_ARGS__) DEFINE_WGMMA(bf16, __VA_ARGS__)
DEFINE_WGMMAS(16, 8, "%8,%9,%10,%11", "%12", "%13,%14,%15,%16", "%17", "%18")
DEFINE_WGMMAS(32, 16, "%16,%17,%18,%19", "%20", "%21,%22,%23,%24", "%25", "%26")
DEFINE_WGMMAS(64, 32, "%32,%33,%34,%35", "%36", "%37,%38,%39,%40", "%41", "%42")
DEFINE_WGMMAS(128, 64, "%64,%65,%66,%67", "%68", "%69,%70,%71,%72", "%73", "%74")
DEFINE_WGMMAS(192, 96, "%96,%97,%98,%99", "%100", "%101,%102,%103,%104", "%105", "%106")
DEFINE_WGMMAS(256, 128, "%128,%129,%130,%131", "%132", "%133,%134,%135,%136", "%137", "%138")

// It takes one half of a tile's columns.
#define DEFINE_HALF(T, HALF, TOKENS, SUMS, WEIGHTS, X, PLACES)                                                             \
  template <> INLINE void sparse_wgmma_from_shared<T, TOKENS, HALF>(float* c, u64 weights, u32 places, u64 x) {            \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #TOKENS "k32.f32." #T "." #T " {" NAMES_##SUMS "}, " WEIGHTS ", " X \
                 ", " PLACES ", " #HALF ", 1, 1, 1, 0, 0;"                                                                 \
                 : SUMS_##SUMS("+f", 0)                                                                                    \
                 : "l"(weights), "l"(x), "r"(places));                                                                     \
  }
#define DEFINE_HALVES(...) \
  DEFINE_HALF(f16, 0, __VA_ARGS__) DEFINE_HALF(f16, 1, __VA_ARGS__) DEFINE_HALF(bf16, 0, __VA_ARGS__) DEFINE_HALF(bf16, 1, __VA_ARGS__)
DEFINE_HALVES(64, 32, "%32", "%33", "%34")
DEFINE_HALVES(128, 64, "%64", "%65", "%66")
DEFINE_HALVES(192, 96, "%96", "%97", "%98")
DEFINE_HALVES(256, 128, "%128", "%129", "%130")

// With bytes, the dense form takes 32 columns, and the sparse one 64.
#define DEFINE_BYTES(SUM, R, TYPES, SIGNS, TOKENS, SUMS, A, X, PLACES)                                                     \
  template <> INLINE void dense_byte_wgmma<TOKENS>(SUM* c, const u32* a, u64 x) {                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #TOKENS "k32." TYPES " {" NAMES_##SUMS "}, {" A "}, " X ", 1" SIGNS ";" \
                 : SUMS_##SUMS(R, 0)                                                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(x));                                                    \
  }                                                                                                                        \
  template <> INLINE void sparse_byte_wgmma<TOKENS>(SUM* c, const u32* a, u32 places, u64 x) {                             \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #TOKENS "k64." TYPES " {" NAMES_##SUMS "}, {" A "}, " X ", " PLACES \
                 ", 0, 1" SIGNS ";"                                                                                        \
                 : SUMS_##SUMS(R, 0)                                                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(x), "r"(places));                                       \
  }
#define DEFINE_BOTH(...) DEFINE_BYTES(float, "+f", "f32.e4m3.e4m3", ", 1, 1", __VA_ARGS__) DEFINE_BYTES(int, "+r", "s32.s8.s8", "", __VA_ARGS__)
DEFINE_BOTH(64, 32, "%32,%33,%34,%35", "%36", "%37")
DEFINE_BOTH(128, 64, "%64,%65,%66,%67", "%68", "%69")
DEFINE_BOTH(192, 96, "%96,%97,%98,%99", "%100", "%101")
DEFINE_BOTH(256, 128, "%128,%129,%130,%131", "%132", "%133")
