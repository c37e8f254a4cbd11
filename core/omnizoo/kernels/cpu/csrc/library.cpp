// The C interface that native.py loads. This file is compiled once for each instruction set, into its own library.
//
// Shapes and types are trusted, since the Python side has checked them. Results go to memory that the caller made.
#include <cstdio>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "decoder.h"
#include "packing.h"
#include "windows.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace omnizoo;

// Numbered as in native.py.
enum class Status : int { kOk, kInvalidArgument, kOutOfMemory };

static thread_local char last_error[128];

template <class Operation>
static Status guarded(Operation operation) noexcept {
  try {
    operation();
    return Status::kOk;
  } catch (const std::invalid_argument& error) {
    std::snprintf(last_error, sizeof(last_error), "%s", error.what());
    return Status::kInvalidArgument;
  } catch (const std::exception&) {  // std::bad_alloc, or a container's std::length_error
    return Status::kOutOfMemory;
  }
}

// Writes the lazy row `result(row)` to each row of a contiguous output.
template <class Result>
static Status map_rows(Index num_threads, Index num_rows, Index width, float* output, Result result) {
  return guarded([&] {
    parallel_for(num_threads, num_rows, width, [&](Index row) { write_row(output + row * width, width, result(row)); });
  });
}

// Why this thread's last call gave kInvalidArgument.
EXPORT const char* omnizoo_last_error() { return last_error; }

// Whether this CPU runs an instruction set. Only the portable library is safe to ask.
EXPORT bool omnizoo_cpu_runs(const char* instruction_set) {
  const auto is = [&](const char* name) { return std::strcmp(instruction_set, name) == 0; };
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every CPU with AVX2 has F16C, which not every compiler can ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (is("avx2")) return has_avx2;
  unsigned features = 0, unused;  // not every compiler can ask about AVX-VNNI by name either
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (is("avx_vnni")) return has_avx2 && (features >> 4 & 1);
  if (is("avx512")) return has_avx512;
  if (is("avx512_vnni")) return has_vnni;
  if (is("avx512_bf16")) return has_vnni && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__)
  if (is("neon")) return true;
#if defined(__linux__)
  if (is("neon_dotprod")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (is("neon_i8mm")) return getauxval(AT_HWCAP2) >> 13 & 1;  // HWCAP2_I8MM, which older headers lack
#elif defined(__APPLE__)
  if (is("neon_dotprod")) return true;
#endif
#endif
  return is("portable");
}

EXPORT Status omnizoo_pack(Index num_threads, const void* weights, Index row_stride, const Matrix& matrix) {
  return guarded([&] {
    with_format(matrix.format, [&](auto weight) {
      pack_matrix(num_threads, static_cast<const decltype(weight)*>(weights), row_stride, matrix);
    });
  });
}

EXPORT Status omnizoo_gather(Index num_threads, const Matrix& matrix, const Index* rows, Index num_rows,
                             float* output) {
  return guarded([&] {
    const auto is_inside = [&](Index row) { return row >= 0 && row < matrix.num_outputs; };
    require(std::all_of(rows, rows + num_rows, is_inside), "rows must lie inside the matrix");
    parallel_for(num_threads, num_rows, kLanes * matrix.num_inputs, [&](Index i) {
      gather_row(matrix, rows[i], output + i * matrix.num_inputs);
    });
  });
}

EXPORT Status omnizoo_linear(Index num_threads, const Rows& x, Index num_rows, const Projection& projection,
                             Activation activation, const Rows& residual, float* output) {
  return guarded([&] {
    const Linear linear(num_threads, num_rows, num_columns(projection.matrix));
    const Epilogue epilogue{{output, projection.matrix.num_outputs}, activation, residual};
    run_team(num_threads, [&](Worker& worker) { linear.run(worker, num_rows, PlainInput{x}, projection, epilogue); });
  });
}

EXPORT Status omnizoo_activation(Index num_threads, const Rows& x, Index num_rows, Index width, Activation activation,
                                 float* output) {
  return map_rows(num_threads, num_rows, width, output, [&](Index row) { return activated(x[row], activation); });
}

EXPORT Status omnizoo_gated_activation(Index num_threads, const Rows& x, Index num_rows, Index width,
                                       Activation activation, float* output) {
  return map_rows(num_threads, num_rows, width, output, [&](Index row) { return gated(x[row], width, activation); });
}

EXPORT Status omnizoo_sigmoid_gate(Index num_threads, const Rows& x, Index num_rows, Index width, const Rows& gate,
                                   Index gate_width, float* output) {
  const auto by_row = [&](Index row) { return sigmoid_gated(x[row], gate[row][0]); };
  const auto by_value = [&](Index row) { return sigmoid_gated(x[row], gate[row]); };
  return gate_width == 1 ? map_rows(num_threads, num_rows, width, output, by_row)
                         : map_rows(num_threads, num_rows, width, output, by_value);
}

EXPORT Status omnizoo_rms_norm(Index num_threads, const Rows& x, Index num_rows, Index width, const float* weight,
                               float eps, float* output) {
  const auto normed = [&](Index row) { return rms_normed(x[row], width, weight, eps); };
  return map_rows(num_threads, num_rows, width, output, normed);
}

EXPORT Status omnizoo_layer_norm(Index num_threads, const Rows& x, Index num_rows, Index width, const float* weight,
                                 const float* bias, float eps, float* output) {
  const auto normed = [&](Index row) { return layer_normed(x[row], width, weight, bias, eps); };
  return map_rows(num_threads, num_rows, width, output, normed);
}

EXPORT Status omnizoo_rotate(Index num_threads, const Rows& x, Index num_tokens, Index num_heads, Index head_size,
                             const Rotation& rotation) {
  return guarded([&] {
    parallel_for(num_threads, num_tokens, num_heads * head_size, [&](Index token) {
      for (Index head = 0; head < num_heads; ++head) rotate_head(x[token] + head * head_size, rotation, token);
    });
  });
}

EXPORT Status omnizoo_attention(Index num_threads, const Heads& heads, const Rows& queries, const Rows& keys,
                                const Rows& values, const Window* windows, Index num_windows, float* output) {
  return guarded([&] {
    std::vector<Span> spans;
    for (Index window = 0; window < num_windows; ++window) spans.push_back(windows[window].span());
    const Attention attention(num_threads, heads, spans);
    run_team(num_threads, [&](Worker& worker) {
      attention.run(worker, queries, WindowedKeys{windows, keys, values}, {output, heads.num_heads * heads.head_size});
    });
  });
}

// Null keys and values write nothing.
EXPORT Status omnizoo_masked_attention(Index num_threads, const Heads& heads, const Rows& queries, const Rows& keys,
                                       const Rows& values, const PagedBatch& batch, const KvCache& cache,
                                       const AttentionRule& rule, float* output) {
  return guarded([&] {
    require(!(keys.data && rule.crosses), "a rule that crosses takes no keys and values");
    const Attention attention = plan_over_cache(num_threads, heads, rule, batch, cache);
    const CacheLayer layer(cache, heads, rule, batch);
    run_team(num_threads, [&](Worker& worker) {
      if (keys.data) layer.write_all(worker, keys, values);
      attention.run(worker, queries, layer, {output, heads.num_heads * heads.head_size});
    });
  });
}

// Of the batch, only the tokens' slots are read.
EXPORT Status omnizoo_write_cache(Index num_threads, const Heads& heads, const Rows& keys, const Rows& values,
                                  const PagedBatch& batch, const KvCache& cache) {
  return guarded([&] {
    check_slots(batch, cache);
    const CacheLayer layer(cache, heads, {}, batch);
    run_team(num_threads, [&](Worker& worker) { layer.write_all(worker, keys, values); });
  });
}

EXPORT Status omnizoo_gated_delta_rule(Index num_threads, const Rows& x, const Rows& gates, const DeltaRule& rule,
                                       const PagedBatch& batch, const StateSlots& states, float* output) {
  return guarded([&] {
    const Recurrence recurrence(num_threads, rule, batch, states);
    const Index width = DeltaLayer::scratch_width(rule);
    const Scratch scratch(batch.num_tokens * width);
    const DeltaLayer layer{rule, batch, states.slots, x, gates, {scratch.data(), width}};
    run_team(num_threads, [&](Worker& worker) { recurrence.run(worker, layer, {output, rule.value_width()}); });
  });
}

EXPORT Status omnizoo_mix_experts(Index num_threads, const Rows& x, Index num_rows, const Rows& scores,
                                  const Experts& experts, float* output) {
  return guarded([&] {
    const Mixture mixture(num_threads, num_rows, experts);
    run_team(num_threads, [&](Worker& worker) {
      mixture.run(worker, PlainInput{x}, scores, experts, {output, experts.hidden_size()});
    });
  });
}

EXPORT Status omnizoo_decode(Index num_threads, const Decoder& decoder, const Rows& embeddings,
                             const Rotation* rotations, const PagedBatch& batch, const DecoderOutputs& outputs) {
  return guarded([&] { decode(num_threads, decoder, embeddings, rotations, batch, outputs); });
}
