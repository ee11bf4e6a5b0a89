//! Lists the steps of `kernels/gemm_blocks.cu`.

/// Bands look for a partner among this many, which keeps the time linear.
const NEIGHBOURS: usize = 256;
/// In units of 16 bytes.
const TILE_SIZE: usize = 128;

/// Each band has the tiles in which its four strips hold a whole block.
pub fn block_steps(bands: &[Vec<u32>], per_strip: usize) -> Vec<[u32; 4]> {
    let mut starts = vec![0];
    bands.iter().for_each(|tiles| starts.push(starts[starts.len() - 1] + 4 * tiles.len()));
    let jobs = pairs(bands, per_strip);
    let mut list = vec![[0; 4]; jobs.len()];
    for (index, job) in jobs.into_iter().enumerate() {
        let (mut steps, begin) =
            (Vec::from_iter((0..per_strip as u32).map(|tile| [tile, 0, 0, 0])), list.len());
        for (group, band) in job.into_iter().enumerate().filter(|own| own.1 < bands.len()) {
            for (before, &tile) in bands[band].iter().enumerate() {
                let step = &mut steps[tile as usize];
                let slot = (step[0] >> 24).count_ones() as usize;
                step[0] |= 1 << (24 + group);
                step[1 + slot] = (TILE_SIZE * (starts[band] + before)) as u32;
                step[3] |= (bands[band].len() as u32) << (16 * slot);
            }
        }
        list.extend(steps.into_iter().filter(|step| step[0] >> 24 != 0));
        list[index] = [begin, list.len(), job[0], job[1]].map(|number| number as u32);
    }
    list
}

/// Greedily, those with the most tiles in common. One that is left over gets a band past the last.
fn pairs(bands: &[Vec<u32>], per_strip: usize) -> Vec<[usize; 2]> {
    let bits_of = |tiles: &Vec<u32>| {
        let mut words = vec![0u64; per_strip.div_ceil(64)];
        tiles.iter().for_each(|&tile| words[tile as usize / 64] |= 1 << (tile % 64));
        words
    };
    let bits: Vec<_> = bands.iter().map(bits_of).collect();
    let common = |&[a, b]: &[usize; 2]| {
        bits[a].iter().zip(&bits[b]).map(|(a, b)| (a & b).count_ones()).sum::<u32>()
    };
    let later = |a: usize| {
        (a + 1..(a + 1).next_multiple_of(NEIGHBOURS).min(bands.len())).map(move |b| [a, b])
    };
    let (mut pairs, mut is_free) =
        (Vec::from_iter((0..bands.len()).flat_map(later)), vec![true; bands.len()]);
    pairs.sort_by_cached_key(|pair| std::cmp::Reverse(common(pair)));
    pairs.retain(|&[a, b]| {
        let are_free = is_free[a] && is_free[b];
        if are_free {
            (is_free[a], is_free[b]) = (false, false);
        }
        are_free
    });
    pairs.extend(is_free.iter().position(|&is_free| is_free).map(|alone| [alone, bands.len()]));
    pairs.sort_unstable();
    pairs
}
