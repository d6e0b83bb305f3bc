"""The exports of Nsight Systems and Nsight Compute."""
