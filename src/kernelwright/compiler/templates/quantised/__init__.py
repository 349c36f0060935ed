"""GEMMs on fp8 and int8 operands, which go to the tensor cores as they are."""
