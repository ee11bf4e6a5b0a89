//! AVX-512's instructions for bf16, which every processor with AMX has too.

use std::arch::x86_64::__cpuid;
use std::sync::LazyLock;

pub fn detected() -> bool {
    super::bytes::avx512::has_vnni()
        && is_x86_feature_detected!("avx512bf16")
        && is_x86_feature_detected!("avx512dq")
}

/// Whether their dot product does more in a cycle than f32's multiply-add. On Intel's processors it does not.
pub fn has_fast_dots() -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
    *IS_AMD && detected()
}

#[target_feature(
    enable = "avx512bf16,avx512dq,avx512vnni,avx512f,avx512bw,avx2,fma,f16c,bmi1,bmi2,popcnt"
)]
pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
    body()
}
