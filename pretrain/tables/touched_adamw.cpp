// AdamW, or its row-wise form, for the listed rows of a rank's table shards. checkpoint/idle_rows.py explains how an
// idle row is caught up. A row's result depends only on its own values, and not on the thread, the order or the layout.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

// One row of an UpdateHistory.
struct Update {
  double decay, step_size, root_correction, keep, drift, offset, squared_offset;
};

// The same fields as _Pass in touched_adamw.py.
struct Pass {
  // For each table, its [shard_rows, width] matrix. Row r is row r % shard_rows of table r / shard_rows.
  // The row-wise form has no exp_avg, and an exp_avg_sq of width 1.
  float **weights, **exp_avg, **exp_avg_sq;
  int32_t* last_update;
  // For each row, its gradient for the newest update if that is still to be applied, or else null.
  const float** gradients;
  const Update* history;
  // By the exponent, up to last_power, the powers of both betas.
  const float (*powers)[2];
  int64_t shard_rows, width, updates, horizon, threads, last_power;
  double beta1, beta2, eps, margin, gradient_scale;
};

namespace {

// Values are handled in blocks, which stay in the first-level cache and are replayed only if they need it.
constexpr int64_t BLOCK = 64, FLOATS_PER_CACHE_LINE = 16;
// Waking the other threads costs more than this many values do.
constexpr int64_t PARALLEL_FROM = 1 << 16;
// Rows lie far apart, so the hardware cannot foresee them. This many values are fetched ahead of those in hand, and
// a row's bookkeeping twice as far ahead.
constexpr int64_t VALUES_AHEAD = 384;
// A thread takes so many values at a time.
constexpr int64_t CHUNK = 1 << 16;

// Brings a row from update `last` to the newest one, as if it had no gradient since.
class CatchUp {
 public:
  CatchUp(const Pass& pass, int64_t last) : pass_(pass), last_(last) {
    const Update& since = pass.history[last];
    keep_ = since.keep;
    drift_ = since.drift;
    // Without drift the offset only has to keep 0 / 0 away.
    offset_ = since.drift ? since.offset / since.drift : 1;
    smallest_root_ = since.drift ? pass.margin * std::sqrt(since.squared_offset / since.drift) : 0;
  }

  void weights(const float* w, const float* m, const float* v, float* __restrict out, int64_t n) const {
    const float keep = keep_, drift = drift_, offset = offset_, smallest_root = smallest_root_;
    int near_epsilon = 0;
#pragma omp simd reduction(| : near_epsilon)
    for (int64_t i = 0; i < n; ++i) {
      const float root = std::sqrt(v[i]);
      near_epsilon |= (m[i] != 0) & (root < smallest_root);
      out[i] = keep * w[i] - drift * m[i] / (root + offset);
    }
    if (near_epsilon) replay(w, m, v, out, n);
  }

 private:
  __attribute__((noinline)) void replay(const float* w, const float* m, const float* v, float* __restrict out,
                                        int64_t n) const {
    double current[BLOCK], root[BLOCK];
    for (int64_t i = 0; i < n; ++i) current[i] = w[i], root[i] = std::sqrt(v[i]);
    const int64_t end = std::min(pass_.updates, last_ + pass_.horizon);
    double moment_scale = 1, root_scale = 1;
    for (int64_t number = last_ + 1; number <= end; ++number) {
      moment_scale *= pass_.beta1;
      root_scale *= std::sqrt(pass_.beta2);
      const Update& update = pass_.history[number];
      const double decay = update.decay, step = update.step_size * moment_scale, eps = pass_.eps;
      const double scale = update.root_correction * root_scale;
      for (int64_t i = 0; i < n; ++i) current[i] = decay * current[i] - step * m[i] / (root[i] * scale + eps);
    }
    for (int64_t i = 0; i < n; ++i) out[i] = current[i] * pass_.history[end].keep;
  }

  const Pass& pass_;
  int64_t last_;
  float keep_, drift_, offset_, smallest_root_;
};

// Where the rows' current values go, if anywhere.
struct Output {
  void* values;
  bool is_bf16;

  void store(const float* from, int64_t at, int64_t n) const {
    if (!is_bf16) {
      float* __restrict floats = static_cast<float*>(values) + at;
#pragma omp simd
      for (int64_t i = 0; i < n; ++i) floats[i] = from[i];
      return;
    }
    uint16_t* __restrict halves = static_cast<uint16_t*>(values) + at;
    for (int64_t i = 0; i < n; ++i) {
      uint32_t bits;
      std::memcpy(&bits, from + i, sizeof bits);
      // To nearest, with ties to even, as torch rounds.
      halves[i] = from[i] != from[i] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
  }
};

struct Row {
  float *w, *m, *v;
  const float* gradient;

  Row(const Pass& pass, int64_t row) : gradient(pass.gradients[row]) {
    const int64_t table = row / pass.shard_rows, within = row % pass.shard_rows, start = within * pass.width;
    w = pass.weights[table] + start;
    m = pass.exp_avg ? pass.exp_avg[table] + start : nullptr;
    v = pass.exp_avg_sq[table] + (pass.exp_avg ? start : within);
  }

  // Inlined, since the compiler drops a call that it takes to have no effect.
  __attribute__((always_inline)) void prefetch(int64_t column, int64_t n) const {
    for (int64_t i = column; i < column + n; i += FLOATS_PER_CACHE_LINE) {
      __builtin_prefetch(w + i);
      if (m) __builtin_prefetch(m + i), __builtin_prefetch(v + i);
      if (gradient) __builtin_prefetch(gradient + i);
    }
  }
};

// Both rules apply the row's pending gradient if it has one. `target` is the pass as of the update before that.

__attribute__((always_inline)) inline void adamw(const Pass& pass, const Pass& target, int64_t last, Row own, Row ahead,
                                                 Output out, int64_t at, int64_t width) {
  const int64_t idle = target.updates - last;
  const CatchUp catch_up(target, last);
  const Update& update = pass.history[pass.updates];
  const float decay = update.decay, step = update.step_size, correction = update.root_correction, eps = pass.eps;
  const float* powers = pass.powers[std::min(idle + 1, pass.last_power)];
  const float old_m = powers[0], new_m = 1 - pass.beta1, old_v = powers[1], new_v = 1 - pass.beta2;
  const float scale = pass.gradient_scale;

  for (int64_t column = 0; column < width; column += BLOCK) {
    const int64_t n = std::min(BLOCK, width - column);
    float *w = own.w + column, *m = own.m + column, *v = own.v + column;
    ahead.prefetch(column, n);
    float caught_up[BLOCK];
    const float* current = idle ? caught_up : w;
    if (idle) catch_up.weights(w, m, v, caught_up, n);
    if (own.gradient) {
#pragma omp simd
      for (int64_t i = 0; i < n; ++i) {
        const float g = own.gradient[column + i] * scale;
        m[i] = old_m * m[i] + new_m * g;
        v[i] = old_v * v[i] + new_v * g * g;
        w[i] = decay * current[i] - step * m[i] / (std::sqrt(v[i]) * correction + eps);
      }
      current = w;
    }
    if (out.values) out.store(current, at + column, n);
  }
}

// It sums in a fixed order, whatever the width of the CPU's vectors.
inline float mean_square(const float* values, float scale, int64_t n) {
  constexpr int64_t LANES = 16;
  float sums[LANES] = {};
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) {
#pragma omp simd
    for (int64_t lane = 0; lane < LANES; ++lane) sums[lane] += values[i + lane] * scale * (values[i + lane] * scale);
  }
  for (int64_t lane = 0; i + lane < n; ++lane) sums[lane] += values[i + lane] * scale * (values[i + lane] * scale);
  for (int64_t half = LANES / 2; half; half /= 2)
    for (int64_t lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  return sums[0] / n;
}

__attribute__((always_inline)) inline void rowwise(const Pass& pass, const Pass& target, int64_t last, Row own,
                                                   Row ahead, Output out, int64_t at, int64_t width) {
  const Update& update = pass.history[pass.updates];
  const float keep = target.history[last].keep * (own.gradient ? update.decay : 1), scale = pass.gradient_scale;
  float step = 0;
  __builtin_prefetch(ahead.v);
  if (own.gradient) {
    const float old_v = pass.powers[std::min(pass.updates - last, pass.last_power)][1], new_v = 1 - pass.beta2;
    const float correction = update.root_correction, eps = pass.eps;
    *own.v = old_v * *own.v + new_v * mean_square(own.gradient, scale, width);
    step = static_cast<float>(update.step_size) * scale / (std::sqrt(*own.v) * correction + eps);
  }
  for (int64_t column = 0; column < width; column += BLOCK) {
    const int64_t n = std::min(BLOCK, width - column);
    float caught_up[BLOCK], *w = own.w + column;
    ahead.prefetch(column, n);
    if (own.gradient) {
#pragma omp simd
      for (int64_t i = 0; i < n; ++i) w[i] = keep * w[i] - step * own.gradient[column + i];
    } else {
      for (int64_t i = 0; i < n; ++i) caught_up[i] = keep * w[i];
    }
    if (out.values) out.store(own.gradient ? w : caught_up, at + column, n);
  }
}

// With a WIDTH above 0, the loops over a row have a known length.
template <int64_t WIDTH>
void visit(const Pass& pass, const Pass& before, const int64_t* rows, int64_t start, int64_t stop, int64_t count,
           Output out) {
  const int64_t width = WIDTH ? WIDTH : pass.width, distance = (VALUES_AHEAD + width - 1) / width;
  for (int64_t i = start; i < stop; ++i) {
    const int64_t row = rows[i], far = rows[std::min(i + 2 * distance, count - 1)];
    __builtin_prefetch(pass.last_update + far);
    __builtin_prefetch(pass.gradients + far);
    if (!out.values && !pass.gradients[row]) continue;
    // Not past this thread's rows, whose bookkeeping another thread may be writing.
    const int64_t next = rows[std::min(i + distance, stop - 1)];
    __builtin_prefetch(pass.history + pass.last_update[next]);
    const Row own(pass, row), ahead(pass, next);
    const Pass& target = own.gradient ? before : pass;
    if (pass.exp_avg)
      adamw(pass, target, pass.last_update[row], own, ahead, out, i * width, width);
    else
      rowwise(pass, target, pass.last_update[row], own, ahead, out, i * width, width);
    if (own.gradient) pass.last_update[row] = pass.updates, pass.gradients[row] = nullptr;
  }
}

}  // namespace

// `rows` are distinct. If `out` is not null it gets their current values. A row with no gradient is never written.
extern "C" void visit_rows(const Pass* pass, const Update* previous_history, const int64_t* rows, int64_t count,
                           void* out, int64_t bf16) {
  Pass before = *pass;
  before.history = previous_history;
  before.updates -= 1;
  const int64_t chunk = std::max<int64_t>(CHUNK / pass->width, 32);
  const auto of_width = pass->width == BLOCK ? visit<BLOCK> : visit<0>;
#pragma omp parallel for schedule(dynamic) num_threads(pass->threads) if (count * pass->width > PARALLEL_FROM)
  for (int64_t start = 0; start < count; start += chunk)
    of_width(*pass, before, rows, start, std::min(start + chunk, count), count, Output{out, bf16 != 0});
}

// Notes where each row's gradient lies: one after another from `first`.
extern "C" void note_gradients(const float** gradients, const int64_t* rows, int64_t count, const float* first,
                               int64_t width) {
  for (int64_t i = 0; i < count; ++i) {
    __builtin_prefetch(gradients + rows[std::min(i + 32, count - 1)], 1);
    gradients[rows[i]] = first + i * width;
  }
}
