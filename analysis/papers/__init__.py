"""The tables and figures of the Matryoshka and Minimal CBM papers."""
