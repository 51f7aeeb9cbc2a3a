"""From a trained run to metrics and correction curves."""
