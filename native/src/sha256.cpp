#include "sha256.h"

#include <algorithm>

// Checking the weights is most of a load, so the processor's own instructions are used where it has them.
#if defined(__x86_64__) && defined(__GNUC__)
#define VKD_X86_SHA
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__) && (defined(__ARM_FEATURE_SHA2) || defined(__ARM_FEATURE_CRYPTO))
#define VKD_ARM_SHA
#include <arm_neon.h>
#ifdef __linux__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif
#endif

namespace vkd {
namespace {

constexpr size_t kBlockBytes = 64;
constexpr uint32_t kRoundConstants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

void compress_portably(uint32_t* state, const uint8_t* block) {
  uint32_t words[64];
  for (int n = 0; n < 16; ++n, block += 4) {
    words[n] = uint32_t{block[0]} << 24 | block[1] << 16 | block[2] << 8 | block[3];
  }
  for (int n = 16; n < 64; ++n) {
    const uint32_t early = words[n - 15], late = words[n - 2];
    words[n] = words[n - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) + words[n - 7] +
               (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
  }
  std::array<uint32_t, 8> working{};
  std::copy_n(state, 8, working.begin());
  for (int n = 0; n < 64; ++n) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t choice = (e & f) ^ (~e & g), majority = (a & b) ^ (a & c) ^ (b & c);
    const uint32_t sum = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice + kRoundConstants[n] + words[n];
    working = {sum + (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority, a, b, c, d + sum, e, f, g};
  }
  for (int n = 0; n < 8; ++n) state[n] += working[n];
}

#if defined(VKD_X86_SHA)

bool has_instructions() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA);
}

// Each step is four rounds. The names list the words of the state in a vector, from its highest lane down.
__attribute__((target("sha,sse4.1"))) void compress_with_instructions(uint32_t* state, const uint8_t* block) {
  const auto load = [](const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); };
  constexpr int kReverse = 0x1B, kHighHalf = 0x0E;
  const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
  const __m128i abcd = _mm_shuffle_epi32(load(state), kReverse), efgh = _mm_shuffle_epi32(load(state + 4), kReverse);
  __m128i abef = _mm_unpackhi_epi64(efgh, abcd), cdgh = _mm_unpacklo_epi64(efgh, abcd), words[16];
#pragma GCC unroll 16
  for (size_t n = 0; n < 16; ++n) {
    if (n < 4) {
      words[n] = _mm_shuffle_epi8(load(block + 16 * n), big_endian);
    } else {
      const __m128i early = _mm_sha256msg1_epu32(words[n - 4], words[n - 3]);
      const __m128i middle = _mm_alignr_epi8(words[n - 1], words[n - 2], 4);
      words[n] = _mm_sha256msg2_epu32(_mm_add_epi32(early, middle), words[n - 1]);
    }
    const __m128i sums = _mm_add_epi32(words[n], load(kRoundConstants + 4 * n));
    cdgh = _mm_sha256rnds2_epu32(cdgh, abef, sums);
    abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32(sums, kHighHalf));
  }
  auto* halves = reinterpret_cast<__m128i*>(state);
  _mm_storeu_si128(halves, _mm_shuffle_epi32(_mm_add_epi32(abcd, _mm_unpackhi_epi64(cdgh, abef)), kReverse));
  _mm_storeu_si128(halves + 1, _mm_shuffle_epi32(_mm_add_epi32(efgh, _mm_unpacklo_epi64(cdgh, abef)), kReverse));
}

#elif defined(VKD_ARM_SHA)

#ifdef __linux__
bool has_instructions() { return getauxval(AT_HWCAP) & HWCAP_SHA2; }
#else
bool has_instructions() { return true; }
#endif

// Each step is four rounds.
void compress_with_instructions(uint32_t* state, const uint8_t* block) {
  uint32x4_t abcd = vld1q_u32(state), efgh = vld1q_u32(state + 4), words[16];
  for (size_t n = 0; n < 16; ++n) {
    words[n] = n < 4 ? vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(block + 16 * n)))
                     : vsha256su1q_u32(vsha256su0q_u32(words[n - 4], words[n - 3]), words[n - 2], words[n - 1]);
    const uint32x4_t sums = vaddq_u32(words[n], vld1q_u32(kRoundConstants + 4 * n)), earlier_abcd = abcd;
    abcd = vsha256hq_u32(abcd, efgh, sums);
    efgh = vsha256h2q_u32(efgh, earlier_abcd, sums);
  }
  vst1q_u32(state, vaddq_u32(vld1q_u32(state), abcd));
  vst1q_u32(state + 4, vaddq_u32(vld1q_u32(state + 4), efgh));
}

#else

bool has_instructions() { return false; }
constexpr auto compress_with_instructions = compress_portably;

#endif

}  // namespace

Sha256& Sha256::add(const void* data, size_t size) {
  static const auto compress = has_instructions() ? compress_with_instructions : compress_portably;
  const auto* next = static_cast<const uint8_t*>(data);
  while (size) {
    const size_t held = size_ % kBlockBytes, taken = std::min(size, kBlockBytes - held);
    if (taken == kBlockBytes) {
      compress(state_.data(), next);
    } else {
      std::copy_n(next, taken, block_.data() + held);
      if (held + taken == kBlockBytes) compress(state_.data(), block_.data());
    }
    next += taken;
    size -= taken;
    size_ += taken;
  }
  return *this;
}

Digest Sha256::finish() {
  const uint64_t bits = size_ * 8;
  Bytes padding = {0x80};
  while ((size_ + padding.size() + sizeof bits) % kBlockBytes) padding.push_back(0);
  for (int shift = 56; shift >= 0; shift -= 8) padding.push_back(static_cast<uint8_t>(bits >> shift));
  add(padding.data(), padding.size());
  Digest digest{};
  for (size_t n = 0; n < digest.size(); ++n) digest[n] = static_cast<uint8_t>(state_[n / 4] >> (24 - n % 4 * 8));
  return digest;
}

Digest sha256(const Bytes& bytes) { return Sha256().add(bytes.data(), bytes.size()).finish(); }

std::string hex(const Digest& digest) {
  constexpr char kDigits[] = "0123456789abcdef";
  std::string digits;
  for (const uint8_t byte : digest) digits += {kDigits[byte / 16], kDigits[byte % 16]};
  return digits;
}

Bytes with_checksum(Bytes bytes) {
  const Digest checksum = sha256(bytes);
  bytes.insert(bytes.end(), checksum.begin(), checksum.end());
  return bytes;
}

Bytes without_checksum(Bytes stored, const char* what) {
  const size_t size = stored.size() - std::min(stored.size(), sizeof(Digest));
  const Digest checksum = Sha256().add(stored.data(), size).finish();
  if (!std::equal(checksum.begin(), checksum.end(), stored.data() + size, stored.data() + stored.size())) {
    damaged(text({"the checksum of ", what, " is wrong"}));
  }
  stored.resize(size);
  return stored;
}

}  // namespace vkd
