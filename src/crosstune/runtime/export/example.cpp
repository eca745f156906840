// Runs the model once, on files of raw values such as NumPy's `tofile` writes.
//
//   c++ -std=c++17 -O2 example.cpp -L. -lNAME -Wl,-rpath,'$ORIGIN' -pthread -o example
//   ./example [--variant NUMBER] weights.bin INPUT... OUTPUT...
//
// A model for ranges needs its inputs' shapes instead, as in --shapes 1x7,1x7.
#include <iostream>
#include <iterator>
#include <sstream>

#include "NAME.hpp"

static std::string describe(const std::vector<crosstune::Tensor> &tensors) {
  std::string text;
  for (const crosstune::Tensor &tensor : tensors) {
    text += " " + tensor.dtype;
    for (int64_t extent : tensor.shape) text += "[" + std::to_string(extent) + "]";
  }
  return text;
}

static crosstune::Shapes parse_shapes(const std::string &text) {
  crosstune::Shapes shapes;
  std::istringstream all(text + ",");
  for (std::string shape, extent; std::getline(all, shape, ',');) {
    shapes.emplace_back();
    for (std::istringstream own(shape); std::getline(own, extent, 'x');) shapes.back().push_back(std::stol(extent));
  }
  return shapes;
}

int main(int count, char **arguments) try {
  crosstune::Plan plan = NAME_plan();
  const crosstune::Variant &first = plan.variants[0];
  std::string usage = "Name weights.bin, and then a file for each tensor of one of these:";
  for (size_t number = 0; number < plan.variants.size(); number++)
    usage += "\n  --variant " + std::to_string(number) + ": inputs" +
             describe(plan.variants[number].inputs) + ", outputs" + describe(plan.variants[number].outputs);
  std::string option = count > 2 ? arguments[1] : "", named = option == "--variant" ? arguments[2] : "";
  crosstune::Shapes shapes = option == "--shapes" ? parse_shapes(arguments[2]) : crosstune::Shapes();
  if (option == "--variant" || option == "--shapes") arguments += 2, count -= 2;
  if (size_t(count) != 2 + first.inputs.size() + first.outputs.size())
    throw std::runtime_error(usage);
  crosstune::Model model(plan, *++arguments);
  if (plan.native->size_count) {
    if (shapes.empty()) throw std::runtime_error("The model is for ranges. Give --shapes.");
    crosstune::Shapes results = model.output_shapes(shapes);
    for (size_t n = 0; n < shapes.size(); n++) plan.variants[0].inputs[n].shape = shapes[n];
    for (size_t n = 0; n < results.size(); n++) plan.variants[0].outputs[n].shape = results[n];
  }

  std::vector<std::vector<char>> memory;
  std::vector<const void *> inputs;
  for (size_t n = 0; n < first.inputs.size(); n++) {
    std::ifstream file(*++arguments, std::ios::binary);
    if (!file) throw std::runtime_error(std::string(*arguments) + " cannot be read");
    memory.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    inputs.push_back(memory.back().data());
  }
  // Raw files have no shapes, so unless a variant is named, their sizes have to tell which it is.
  std::vector<size_t> fitting;
  for (size_t number = 0; number < plan.variants.size(); number++) {
    bool fits = named.empty() || named == std::to_string(number);
    for (size_t n = 0; n < inputs.size(); n++)
      fits &= memory[n].size() == plan.variants[number].inputs[n].bytes();
    if (fits && plan.variants[number].accepts(inputs)) fitting.push_back(number);
  }
  if (fitting.size() != 1)
    throw std::runtime_error("The inputs fit " + std::to_string(fitting.size()) + " shapes. " + usage);

  const std::vector<crosstune::Tensor> &results = plan.variants[fitting[0]].outputs;
  std::vector<void *> outputs;
  for (const crosstune::Tensor &tensor : results)
    outputs.push_back(memory.emplace_back(tensor.bytes()).data());

  if (plan.native->size_count)
    model.run_shaped(shapes, inputs, outputs);
  else
    model.run(inputs, outputs, fitting[0]);

  for (size_t n = 0; n < outputs.size(); n++) {
    std::ofstream file(*++arguments, std::ios::binary);
    if (!file.write(static_cast<char *>(outputs[n]), results[n].bytes()).flush())
      throw std::runtime_error(std::string(*arguments) + " cannot be written");
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
