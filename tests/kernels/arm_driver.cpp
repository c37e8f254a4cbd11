// Runs products and attention for test_arm.py, which cannot load a library of another architecture.
//
// Reads the sizes, bfloat16 weights and float32 rows from stdin. Writes the products, the gathered weights, and the
// attention of the rows to themselves as one head.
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

int main() {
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
  write_values(omnizoo_attention(2, {1, 1, num_inputs, false}, x, x, x, &window, 1, attended.data()), attended);
}
