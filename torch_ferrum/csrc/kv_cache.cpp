// Appends tokens to a paged KV cache.
#include "kv_cache.h"

namespace ferrum::FERRUM_ISA {
namespace {

template <class T, class Entry = T>
void kv_cache_append(Tensor<const T> k, Tensor<const T> v, Tensor<Entry> k_cache, Tensor<Entry> v_cache,
                     Indices slots) {
  const Int block_size = k_cache.shape[1], heads = k.shape[1];
  slots.check("kv_cache_append", "slots", -1, k_cache.shape[0] * block_size - 1);
  parallel(k.shape[0], 2 * heads * k.shape[2], [&](Int token) {
    const Int slot = slots(token), block = slot / block_size, offset = slot % block_size;
    for (Int head = 0; head < heads && slot >= 0; ++head) {
      write_head(k_cache, block, offset, head, k.at(token, head));
      write_head(v_cache, block, offset, head, v.at(token, head));
    }
  });
}

template <class T>
constexpr auto kv_cache_append_int8 = kv_cache_append<T, Code>;

}  // namespace

FERRUM_KERNEL(kv_cache_append)
FERRUM_KERNEL(kv_cache_append_int8)

}  // namespace ferrum::FERRUM_ISA
