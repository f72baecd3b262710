"""GliGAN, from the winning entries of BraTS 2023 and 2024: a conditional GAN that inpaints tumours into real scans."""
