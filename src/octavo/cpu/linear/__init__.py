"""Linear layers, gated MLPs and mixtures of experts: packed weights, their GEMMs and the epilogues."""
