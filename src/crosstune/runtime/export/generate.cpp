// Goes on from some token ids, always with the likeliest next one, and prints the new ids.
//
//   c++ -std=c++17 -O2 example.cpp -L. -lNAME -Wl,-rpath,'$ORIGIN' -pthread -o example
//   ./example weights.bin COUNT ID...
//
// Any binding of the `tokenizers` library turns text into ids and back, with tokenizer.json.
#include <algorithm>
#include <iostream>

#include "NAME.hpp"

int main(int count, char **arguments) try {
  if (count < 4) throw std::runtime_error("Name weights.bin, how many tokens to add, and the first ones.");
  crosstune::Model model(NAME_plan(), arguments[1]);
  crosstune::Sequence sequence(model);
  std::vector<int64_t> tokens;
  for (int n = 3; n < count; n++) tokens.push_back(std::stol(arguments[n]));
  for (long left = std::stol(arguments[2]); left > 0; left--) {
    std::vector<float> logits = sequence.extend(tokens);
    tokens = {std::max_element(logits.begin(), logits.end()) - logits.begin()};
    std::cout << tokens[0] << std::endl;
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
