"""Language models beside llama.cpp and ONNX Runtime GenAI."""
