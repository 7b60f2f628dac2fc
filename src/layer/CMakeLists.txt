target_sources(moefuse PRIVATE
  checks.cpp config.cpp experts.cpp forward.cpp grouped.cpp moe.cpp operands.cpp overlap.cpp round.cpp router.cpp
  staging.cpp weights.cpp workspace.cpp)
