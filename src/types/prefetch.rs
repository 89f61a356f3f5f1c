//! CPU cache prefetching. With many devices, cache misses are most of a packet's cost.

const CACHE_LINE_BYTES: usize = 64;

/// Prefetches `bytes` from the start of `items[index]`. The range may be out of bounds.
#[inline(always)]
pub fn prefetch<T>(items: &[T], index: usize, bytes: usize) {
    prefetch_range(items, index, 0..bytes);
}

/// Prefetches the byte `range` of `items[index]`.
#[inline(always)]
pub fn prefetch_range<T>(items: &[T], index: usize, range: std::ops::Range<usize>) {
    let start = items.as_ptr().wrapping_add(index).addr() + range.start;
    let bytes = range.len();
    // `prefetch_index` takes an offset from a slice, so the address is made relative to an empty one.
    let origin: &[u8] = &[];
    for line in 0..bytes.div_ceil(CACHE_LINE_BYTES) {
        prefetch_index::prefetch_index(
            origin,
            (start + line * CACHE_LINE_BYTES).wrapping_sub(origin.as_ptr().addr()),
        );
    }
}
