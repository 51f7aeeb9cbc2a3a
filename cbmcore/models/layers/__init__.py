"""The layers and tensor layouts that models share."""
