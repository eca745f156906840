// Runs the model once, on files of raw values such as NumPy's `tofile` writes.
//
//   c++ -std=c++17 -O2 example.cpp -L. -lmodel -Wl,-rpath,'$ORIGIN' -pthread -o example
//   ./example weights.bin INPUT... OUTPUT...
#include <iostream>

#include "model.hpp"

static void list(const char *side, const std::vector<crosstune::Tensor> &tensors) {
  for (const crosstune::Tensor &tensor : tensors) {
    std::cerr << "  " << side << ": " << tensor.dtype;
    for (int64_t extent : tensor.shape) std::cerr << '[' << extent << ']';
    std::cerr << '\n';
  }
}

int main(int count, char **arguments) try {
  const crosstune::Plan &plan = model_plan();
  if (size_t(count) != 2 + plan.inputs.size() + plan.outputs.size()) {
    std::cerr << "Name weights.bin, and then a file for each of these:\n";
    list("input", plan.inputs), list("output", plan.outputs);
    return 2;
  }
  crosstune::Model model(plan, *++arguments);

  std::vector<std::vector<char>> memory;
  std::vector<const void *> inputs;
  std::vector<void *> outputs;
  for (const crosstune::Tensor &tensor : plan.inputs) {
    char *data = memory.emplace_back(tensor.bytes()).data();
    std::ifstream file(*++arguments, std::ios::binary);
    if (!file.read(data, tensor.bytes()) || file.peek() != EOF)
      throw std::runtime_error(*arguments + (" needs " + std::to_string(tensor.bytes()) + " bytes"));
    inputs.push_back(data);
  }
  for (const crosstune::Tensor &tensor : plan.outputs)
    outputs.push_back(memory.emplace_back(tensor.bytes()).data());

  model.run(inputs, outputs);

  for (size_t n = 0; n < outputs.size(); n++) {
    std::ofstream file(*++arguments, std::ios::binary);
    if (!file.write(static_cast<char *>(outputs[n]), plan.outputs[n].bytes()).flush())
      throw std::runtime_error(std::string(*arguments) + " cannot be written");
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
