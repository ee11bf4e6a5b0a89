//! Lists the steps of `kernels/gemm_blocks.cu`.

/// Partners are swapped among this many pairs, which keeps the time linear.
const NEIGHBOURS: usize = 128;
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

/// A job has a step for each tile in either band, and the longest jobs end last. So pairs swap partners where
/// that lowers the sum of their steps' cubes. A band that is left over gets one past the last.
fn pairs(bands: &[Vec<u32>], per_strip: usize) -> Vec<[usize; 2]> {
    let mut bits = vec![vec![0u64; per_strip.div_ceil(64)]; bands.len().next_multiple_of(2)];
    for (words, tiles) in bits.iter_mut().zip(bands) {
        tiles.iter().for_each(|&tile| words[tile as usize / 64] |= 1 << (tile % 64));
    }
    let cost = |&[a, b]: &[usize; 2]| {
        bits[a]
            .iter()
            .zip(&bits[b])
            .map(|(a, b)| u64::from((a | b).count_ones()))
            .sum::<u64>()
            .pow(3)
    };
    let mut pairs = Vec::from_iter((0..bits.len()).step_by(2).map(|band| [band, band + 1]));
    for near in pairs.chunks_mut(NEIGHBOURS) {
        for one in (0..near.len()).cycle().take(2 * near.len()) {
            for other in (0..near.len()).filter(|&other| other != one) {
                let ([a, b], [c, d]) = (near[one], near[other]);
                let ways = [[[a, b], [c, d]], [[a, c], [b, d]], [[a, d], [b, c]]];
                let best = ways.into_iter().min_by_key(|way| way.iter().map(cost).sum::<u64>());
                [near[one], near[other]] = best.expect("there are three");
            }
        }
    }
    pairs
}
