#include <cmath>

#include "runtime/params.hpp"
#include "support.hpp"

namespace kernship::core {
namespace {

std::optional<uint64_t> half(double value) {
  return pack_number(ParamKind::Float, 2, Value::of(value));
}

double magnitude(int bits) {
  return bits < 1024 ? std::ldexp(bits, -24) : std::ldexp(1024 + bits % 1024, bits / 1024 - 25);
}

TEST(Params, FiniteHalvesRoundTripAndTiesGoToEven) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    ASSERT_EQ(half(magnitude(bits)), bits);
    ASSERT_EQ(half(-magnitude(bits)), bits | 0x8000);
    if (bits == 0) continue;
    ASSERT_EQ(half((magnitude(bits - 1) + magnitude(bits)) / 2), bits & ~1);
  }
  EXPECT_EQ(half(HUGE_VAL), 0x7c00);
  EXPECT_EQ(half(NAN), 0x7e00);
  EXPECT_FALSE(half(65520));
}

TEST(Params, IntegersFitTheirWidthExactly) {
  for (const uint32_t bytes : {1, 2, 4}) {
    const auto fits = [&](ParamKind kind, int64_t n) {
      return pack_number(kind, bytes, Value::of(n)).has_value();
    };
    const int64_t top = int64_t{1} << (bytes * 8 - 1);
    EXPECT_TRUE(fits(ParamKind::Int, -top) && fits(ParamKind::Int, top - 1));
    EXPECT_FALSE(fits(ParamKind::Int, -top - 1) || fits(ParamKind::Int, top));
    EXPECT_TRUE(fits(ParamKind::UInt, 2 * top - 1));
    EXPECT_FALSE(fits(ParamKind::UInt, -1) || fits(ParamKind::UInt, 2 * top));
  }
}

}  // namespace
}  // namespace kernship::core
