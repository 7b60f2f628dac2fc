// Cuts a long call into chunks of tokens, which take turns in one bounded workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace moefuse::layer {

struct ChunkLimits {
  std::size_t bytes = 0;
  int routes = 0;
};

struct Chunks {
  int tokens = 0;         // in each chunk but the last
  std::size_t bytes = 0;  // of workspace
};

// `bytes_for(n)` is the workspace of n tokens, and must never shrink as n grows. Then neither does the result's.
template <class BytesFor>
Chunks plan_chunks(int tokens, int routes_per_token, const ChunkLimits& limits, const BytesFor& bytes_for) {
  if (tokens == 0) return {};
  int longest = std::min(tokens, limits.routes / routes_per_token);
  std::size_t bytes = bytes_for(longest);
  if (bytes > limits.bytes) {
    int too_long = longest;
    longest = 1;
    while (too_long - longest > 1) {
      const int middle = (longest + too_long) / 2;
      (bytes_for(middle) <= limits.bytes ? longest : too_long) = middle;
    }
    bytes = bytes_for(longest);
  }
  // Every chunk reads the weights once, so a short last one would be the least efficient: even them out.
  const int count = ((tokens - 1) / longest) + 1;
  return {.tokens = ((tokens - 1) / count) + 1, .bytes = bytes};
}

// Calls `run(first, count)` for each chunk.
template <class Run>
void for_each_chunk(int tokens, const Chunks& chunks, const Run& run) {
  for (std::int64_t first = 0; first < tokens; first += chunks.tokens) {
    run(first, static_cast<int>(std::min<std::int64_t>(chunks.tokens, tokens - first)));
  }
}

}  // namespace moefuse::layer
