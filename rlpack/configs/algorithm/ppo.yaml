name: ppo
kl_coef: 0.001
