"""fp32 GEMMs on operands that were widened from 16 bits or fewer."""
