#pragma once
#include <cstdlib>
#include <string>
namespace moefuse::cuda {
struct Tuning { int v[12]; unsigned long long* trace; };
inline const Tuning& tuning() {
  static const Tuning t = [] {
    Tuning r{};
    for (int i = 0; i < 12; ++i) if (const char* s = std::getenv(std::string{'K', "0123456789AB"[i]}.c_str())) r.v[i] = std::atoi(s);
    return r;
  }();
  return t;
}
}
