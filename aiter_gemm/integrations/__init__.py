"""What faces other projects: aiter's and DeepGEMM's signatures, and models' layers."""
