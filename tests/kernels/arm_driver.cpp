// Runs the kernels for test_arm.py, which cannot load a library of another architecture.
// Its argument names a job, which reads from stdin and writes to stdout.
#include <numeric>

#include "library.cpp"

template <class Value>
static std::vector<Value> read_values(Index count) {
  std::vector<Value> values(count);
  require(Index(std::fread(values.data(), sizeof(Value), count, stdin)) == count, "the input is too short");
  return values;
}

static void write_values(Status status, const std::vector<float>& values) {
  require(status == Status::kOk, "an operation failed");
  std::fwrite(values.data(), sizeof(float), values.size(), stdout);
}

// One new sequence through one head. Reads the sizes, then the inputs, the gates and the rule's tensors.
static void run_delta_rule() {
  const std::vector<Index> sizes = read_values<Index>(4);
  const Index num_tokens = sizes[0], key_size = sizes[1], value_size = sizes[2], num_taps = sizes[3];
  const Index num_channels = 2 * key_size + value_size, width = num_channels + value_size;
  std::vector<float> x = read_values<float>(num_tokens * width), gates = read_values<float>(num_tokens * 2);
  const std::vector<float> taps = read_values<float>(num_taps * num_channels), own = read_values<float>(3 + value_size);
  const DeltaRule rule{1, 1, key_size, value_size, num_taps, taps.data(), &own[0], &own[1], &own[3], own[2]};
  const std::vector<int32_t> starts{0, int32_t(num_tokens)}, none(num_tokens, -1);
  const PagedBatch batch{starts.data(), nullptr, nullptr, nullptr, 1, num_tokens, 0, none.data(), none.data()};
  std::vector<float> y(num_tokens * value_size);
  write_values(omnizoo_gated_delta_rule(2, {x.data(), width}, {gates.data(), 2}, rule, batch, {}, y.data()), y);
}

// Two experts for each row. Reads the sizes, then the rows, the scores, and all float32 gate_up and down matrices.
static void run_experts() {
  const std::vector<Index> sizes = read_values<Index>(4);
  const Index num_rows = sizes[0], count = sizes[1], size = sizes[2], width = sizes[3];
  std::vector<float> x = read_values<float>(num_rows * size), scores = read_values<float>(num_rows * count);
  std::list<std::vector<float>> panels;
  std::vector<Projection> all;
  for (Index index = 0; index < 2 * count; ++index) {
    const Index outputs = index < count ? 2 * width : size, inputs = index < count ? size : width;
    float* data = panels.emplace_back(round_up(outputs, kPanelWidth) * inputs).data();
    all.push_back({{data, Format::kFloat32, outputs, inputs, Encoding::kWidened, inputs * kWordRowBytes}, nullptr});
    write_values(omnizoo_pack(2, read_values<float>(outputs * inputs).data(), inputs, all.back().matrix), {});
  }
  const Experts experts{&all[0], &all[count], count, 2, Activation::kSilu, true};
  std::vector<float> y(x.size());
  write_values(omnizoo_mix_experts(2, {x.data(), size}, num_rows, {scores.data(), count}, experts, y.data()), y);
}

// One new sequence through one head, with a window and a soft cap. Reads the sizes and the rule, then the three inputs.
static void run_masked_attention() {
  const std::vector<Index> sizes = read_values<Index>(3);
  const std::vector<float> scoring = read_values<float>(2);
  const Index num_tokens = sizes[0], size = sizes[1], num_pages = ceil_div(num_tokens, kPageSize);
  std::vector<float> inputs = read_values<float>(3 * num_tokens * size), pages(2 * num_pages * kPageSize * size);
  std::vector<int32_t> starts{0, int32_t(num_tokens)}, in_order(num_tokens);
  std::iota(in_order.begin(), in_order.end(), 0);
  const PagedBatch batch{starts.data(), &starts[1], in_order.data(), in_order.data(), 1, num_tokens, num_pages};
  const Rows queries{inputs.data(), size}, keys = queries.from_row(num_tokens), values = keys.from_row(num_tokens);
  const KvCache cache{pages.data(), Format::kFloat32, num_pages};
  const AttentionRule rule{scoring[0], scoring[1], sizes[2], false};
  std::vector<float> y(num_tokens * size);
  const Heads heads{1, 1, size};
  write_values(omnizoo_masked_attention(2, heads, queries, keys, values, batch, cache, rule, y.data()), y);
}

// Reads the sizes, bfloat16 weights and float32 rows. Writes the products, the gathered weights, and the attention of
// the rows to themselves as one head.
static void run_products() {
  const std::vector<Index> sizes = read_values<Index>(5);
  const Index num_rows = sizes[0], num_outputs = sizes[1], num_inputs = sizes[2], panel_bytes = sizes[4];
  const std::vector<BFloat16> weights = read_values<BFloat16>(num_outputs * num_inputs);
  std::vector<float> inputs = read_values<float>(num_rows * num_inputs);
  const Rows x{inputs.data(), num_inputs};

  std::vector<char> panels(ceil_div(num_outputs, kPanelWidth) * panel_bytes);
  const Matrix matrix{panels.data(), Format::kBFloat16, num_outputs, num_inputs, Encoding(sizes[3]), panel_bytes};
  write_values(omnizoo_pack(2, weights.data(), num_inputs, matrix), {});

  std::vector<float> products(num_rows * num_outputs), gathered(weights.size()), attended(inputs.size());
  write_values(omnizoo_linear(2, x, num_rows, {matrix, nullptr}, Activation::kSilu, {}, products.data()), products);
  std::vector<Index> rows(num_outputs);
  std::iota(rows.begin(), rows.end(), 0);
  write_values(omnizoo_gather(2, matrix, rows.data(), num_outputs, gathered.data()), gathered);
  const Window window{0, num_rows, 0, num_rows};
  write_values(omnizoo_attention(2, {1, 1, num_inputs}, x, x, x, &window, 1, attended.data()), attended);
}

// One head in 8 bits. Reads the sizes, then the three inputs.
static void run_rounded_attention() {
  const std::vector<Index> sizes = read_values<Index>(2);
  const Index num_tokens = sizes[0], size = sizes[1];
  std::vector<float> inputs = read_values<float>(3 * num_tokens * size), y(num_tokens * size);
  const Rows queries{inputs.data(), size}, keys = queries.from_row(num_tokens), values = keys.from_row(num_tokens);
  const Window window{0, num_tokens, 0, num_tokens};
  write_values(omnizoo_attention(2, {1, 1, size, Arithmetic::kInt8}, queries, keys, values, &window, 1, y.data()), y);
}

// Reads the sizes, the groups, each of a packed weight's arrays after its number of bytes, and the rows.
static void run_grouped() {
  const std::vector<Index> sizes = read_values<Index>(3);
  const Index num_rows = sizes[0], num_outputs = sizes[1];
  Groups groups = read_values<Groups>(1)[0];
  std::list<std::vector<int8_t>> held;
  const auto array = [&]() -> int8_t* {
    const Index num_bytes = read_values<Index>(1)[0];
    return num_bytes ? held.emplace_back(read_values<int8_t>(num_bytes)).data() : nullptr;
  };
  const Index depth = groups.num_columns;
  const Matrix matrix{array(), Format(sizes[2]), num_outputs, depth, Encoding::kGrouped,
                      round_up(depth, kStepColumns) * groups.bits * kPanelWidth / 8, &groups};
  groups.scales = array(), groups.minimums = array();
  groups.group_scales = array(), groups.group_minimums = array(), groups.zeros = array();
  std::vector<float> x = read_values<float>(num_rows * depth), y(num_rows * num_outputs);
  write_values(omnizoo_linear(2, {x.data(), depth}, num_rows, {matrix, nullptr}, Activation::kNone, {}, y.data()), y);
}

int main(int, char** arguments) {
  if (std::strcmp(arguments[1], "products") == 0) run_products();
  if (std::strcmp(arguments[1], "masked_attention") == 0) run_masked_attention();
  if (std::strcmp(arguments[1], "rounded_attention") == 0) run_rounded_attention();
  if (std::strcmp(arguments[1], "delta_rule") == 0) run_delta_rule();
  if (std::strcmp(arguments[1], "experts") == 0) run_experts();
  if (std::strcmp(arguments[1], "grouped") == 0) run_grouped();
}
