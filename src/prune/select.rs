//! Marks the highest of a list of scores, without sorting it.

use rayon::prelude::*;

const CHUNK: usize = 1 << 18;
const BUCKET_SHIFT: u32 = 48;

/// An integer in the order of the numbers, the same for both zeros.
#[inline]
pub fn key(score: f64) -> u64 {
    let bits = (score + 0.0).to_bits();
    bits ^ ((bits as i64 >> 63) as u64 | 1 << 63)
}

/// The lowest key that stays, and how many of its holders do.
struct Cut {
    key: u64,
    ties: usize,
}

impl Cut {
    /// `count` is at least 1. Reorders the keys.
    fn among(keys: &mut [u64], count: usize) -> Self {
        let (_, &mut key, above) = keys.select_nth_unstable(keys.len() - count);
        Self { key, ties: 1 + above.iter().filter(|&&other| other == key).count() }
    }

    #[inline]
    fn admits(&mut self, key: u64) -> bool {
        let tied = key == self.key && self.ties > 0;
        self.ties -= usize::from(tied);
        key > self.key || tied
    }
}

/// Tells `mark`, key after key, whether it is among the `count` highest. For lists that one thread
/// handles; `spare` is reused between calls.
pub fn mark_highest(keys: &[u64], count: usize, spare: &mut Vec<u64>, mut mark: impl FnMut(bool)) {
    if keys.len() <= 8 || count == 0 {
        for (index, key) in keys.iter().enumerate() {
            let earlier = keys[..index].iter().filter(|&other| other >= key);
            let later = keys[index + 1..].iter().filter(|&other| other > key);
            mark(count > 0 && earlier.count() + later.count() < count);
        }
        return;
    }
    keys.clone_into(spare);
    let mut cut = Cut::among(spare, count);
    keys.iter().for_each(|&key| mark(cut.admits(key)));
}

/// One byte for each score: 1 for the `count` highest. For long lists, on all cores.
pub fn highest<T: Copy + Sync>(
    scores: &[T],
    count: usize,
    key_of: impl Fn(T) -> u64 + Sync,
) -> Vec<u8> {
    let mut keep = vec![0; scores.len()];
    if count == 0 {
        return keep;
    }
    let cut = find_cut(scores, count, &key_of);
    let tied_in = |chunk: &[T]| chunk.iter().filter(|&&score| key_of(score) == cut.key).count();
    let mut ties: Vec<usize> = scores.par_chunks(CHUNK).map(tied_in).collect();
    let mut left = cut.ties;
    for allowed in &mut ties {
        *allowed = left.min(*allowed);
        left -= *allowed;
    }
    let chunks = keep.par_chunks_mut(CHUNK).zip(scores.par_chunks(CHUNK)).zip(ties);
    chunks.for_each(|((keep, scores), ties)| {
        let mut cut = Cut { ties, ..cut };
        for (keep, &score) in keep.iter_mut().zip(scores) {
            *keep = cut.admits(key_of(score)).into();
        }
    });
    keep
}

/// Counts the keys' leading bits first, so that only one bucket of them is copied.
fn find_cut<T: Copy + Sync>(
    scores: &[T],
    mut count: usize,
    key_of: &(impl Fn(T) -> u64 + Sync),
) -> Cut {
    if scores.len() <= CHUNK / 8 {
        return Cut::among(&mut scores.iter().map(|&s| key_of(s)).collect::<Vec<_>>(), count);
    }
    let share = scores.len().div_ceil(rayon::current_num_threads());
    let histogram = |chunk: &[T]| {
        let mut counts = vec![0usize; 1 << (64 - BUCKET_SHIFT)];
        chunk.iter().for_each(|&score| counts[(key_of(score) >> BUCKET_SHIFT) as usize] += 1);
        counts
    };
    let histograms: Vec<_> = scores.par_chunks(share).map(histogram).collect();
    let mut bucket = u64::MAX >> BUCKET_SHIFT;
    loop {
        let size: usize = histograms.iter().map(|counts| counts[bucket as usize]).sum();
        if size >= count {
            break;
        }
        count -= size;
        bucket -= 1;
    }
    let inside = scores.par_chunks(CHUNK).flat_map_iter(|chunk| {
        chunk.iter().map(|&score| key_of(score)).filter(|key| key >> BUCKET_SHIFT == bucket)
    });
    Cut::among(&mut inside.collect::<Vec<_>>(), count)
}

/// The magnitude up to which a share of these finite values lies.
pub fn threshold(mut values: Vec<f32>, share: f64) -> crate::error::Result<f32> {
    let dropped = values.len() - crate::Pattern::unstructured(share)?.kept(values.len());
    let by_magnitude = |a: &f32, b: &f32| a.abs().total_cmp(&b.abs());
    Ok(dropped
        .checked_sub(1)
        .map_or(0.0, |last| values.select_nth_unstable_by(last, by_magnitude).1.abs()))
}
