// How a layer divides between ranks.
#pragma once

#include <string_view>

#include "moefuse/moe.hpp"

namespace moefuse::checkpoint {

struct Range {
  int first = 0;
  int count = 0;

  [[nodiscard]] int end() const { return first + count; }
};

// A rank's run of experts. The first ranks take one more where the count does not divide.
Range experts_of(Shard expert_parallel, int experts);

// The fewest channels that a format can be cut by.
int channel_step(Format format);

// A rank's run of the intermediate dimension, cut between the format's groups. It is empty for the last ranks if
// there are more ranks than groups.
Range channels_of(Shard shard, int width, Format format);

// Refuses a shard that is not one of 1 to `most` ranks.
void check_shard(std::string_view option, Shard shard, int most, std::string_view reason);

// Those channels of an expert. Only the part with channel 0 keeps the down bias, so that it counts once.
ExpertWeights slice_channels(ExpertWeights weights, Range channels);

}  // namespace moefuse::checkpoint
